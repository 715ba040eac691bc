"""MLX's stacks of experts, and the layers that Q4_1 cannot hold. test_formats.py has a checkpoint that it wrote."""

import pytest
import torch
from torch.testing import assert_close

import quantplan.torch as qt
from quantplan.transformers import load
from tests.support.language_models import logits
from tests.transformers.makers import edited
from tests.transformers.test_mixtures import EXPERTS, mixture


def in_mlx(weight, bits, smallest):
    """Random planes in groups of 32, whose values `weight` takes."""
    codes = torch.randint(2**bits, weight.shape)
    scales = (torch.rand(*weight.shape[:-1], weight.shape[-1] // 32) + 1).div(-4 * 2**bits).bfloat16()
    offsets = (torch.rand_like(scales) + 1) / 8
    scales.view(-1)[0] = smallest
    weight.copy_(codes * scales.float().repeat_interleave(32, -1) + offsets.float().repeat_interleave(32, -1))
    words = (codes.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)
    return {"weight": words.to(torch.uint32), "scales": scales, "biases": offsets}


@pytest.mark.parametrize(("bits", "smallest"), [(4, 2**-24), (2, 2**-24), (4, 2**-25), (8, 2**-24)])
def test_experts_and_a_router(bits, smallest, tmp_path):
    (theirs := mixture("qwen3_moe")).save_pretrained(tmp_path / "dense", save_original_format=False)
    mlp, experts = EXPERTS.removesuffix(".experts"), theirs.get_submodule(EXPERTS)
    tensors = dict.fromkeys([f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"])
    stacks = zip(("gate", "up", "down"), (*experts.gate_up_proj.data.chunk(2, 1), experts.down_proj.data), strict=True)
    weights = {f"{mlp}.switch_mlp.{name}_proj": (one, bits) for name, one in stacks}
    for name, (weight, own) in (weights | {f"{mlp}.gate": (theirs.get_submodule(mlp).gate.weight.data, 8)}).items():
        tensors |= {f"{name}.{end}": one for end, one in in_mlx(weight, own, smallest).items()}
    config = {"bits": 8, "group_size": 32} | {name: {"bits": bits, "group_size": 32} for name in weights}
    folder = edited(tmp_path / "dense", tmp_path / "mlx", tensors=tensors, quantization_config=config)
    (path := folder / "config.json").write_text(path.read_text().replace('"quantization_config"', '"quantization"'))
    ours = load(folder)
    assert isinstance(ours.get_submodule(EXPERTS), qt.PackedExperts) == (bits < 8 and smallest == 2**-24)
    assert_close(logits(ours), logits(theirs), rtol=1e-4, atol=1e-5)
