"""MLX's affine weights, each of which is `scale * code + offset`.

An offset is any float, so it is no zero point. GGUF's Q4_1 has just that form for codes of up to 4 bits, in f16. Where
it cannot hold a layer exactly, the layer is decoded.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor

from quantplan.checkpoints.integers import as_bytes, unpack
from quantplan.checkpoints.repository import Repository
from quantplan.checkpoints.scheme import Rewritten, Scheme, Settings, expect
from quantplan.checkpoints.stored import FLOATS, Stored, keys_under, reading
from quantplan.runtime.errors import UnsupportedError
from quantplan.torch import GgufLinear

# mlx-lm keeps the tensors of these as transformers has them, but for stacking experts. Of others it may transpose
# convolutions or add 1 to norms, which no tensor shows.
MODEL_TYPES = """
    cohere gemma gemma2 gemma3_text glm4 granite llama mistral mixtral olmo2 olmoe phi phi3 qwen2 qwen2_moe qwen3
    qwen3_moe smollm3 starcoder2
""".split()  # noqa: SIM905
_EXPERTS = ".switch_mlp."
_BLOCK = 32  # of Q4_1


class _Codes(Settings):
    bits: int = 4
    group_size: PositiveInt = 64
    mode: str = "affine"

    def model_post_init(self, context: Any) -> None:
        expect("mode", self.mode, "affine")
        expect("bits", self.bits, 2, 3, 4, 8)
        expect("group_size", self.group_size, 32, 64, 128)


class Mlx(Scheme, _Codes):
    method = "mlx"
    model_type: str | None = None
    layers: dict[str, _Codes | bool] = {}  # noqa: RUF012  # those that differ, whose names are keys of the config

    @model_validator(mode="before")
    @classmethod
    def _gather_layers(cls, given: Any) -> Any:
        layers = {key: one for key, one in given.items() if "." in key or key == "lm_head"}
        return {key: one for key, one in given.items() if key not in layers} | {"layers": layers}

    def model_post_init(self, context: Any) -> None:
        _Codes.model_post_init(self, context)
        expect("model_type", self.model_type, *MODEL_TYPES)

    @classmethod
    def find(cls, config: Mapping[str, Any], repository: Repository) -> Mapping[str, Any] | None:
        own = config.get("quantization")
        return {**own, "model_type": config.get("model_type")} if isinstance(own, dict) and "bits" in own else None

    def name_of(self, key: str) -> str:
        module, is_expert, end = key.partition(_EXPERTS)
        return f"{module}.experts.{end.replace('_proj.', '.')}" if is_expert else key

    def layer(self, stored: Stored, name: str) -> GgufLinear:
        codes, scales, offsets = self._planes(stored)
        if self._codes(stored.prefix).bits > 4 or not _fits_f16(scales, offsets):
            raise UnsupportedError("expected codes of up to 4 bits, and scales and offsets that f16 holds")
        halves = codes.view(len(codes), -1, 2, _BLOCK // 2)
        pairs = torch.stack([scales, offsets], -1).half().repeat_interleave(codes.shape[-1] // _BLOCK, 1)
        blocks = torch.cat([as_bytes(pairs), halves[:, :, 0] | halves[:, :, 1] << 4], -1)
        return GgufLinear.from_blocks(blocks.flatten(1), stored.bias(len(codes)), format="Q4_1")

    def rewritten(self, tensors: Mapping[str, Tensor]) -> dict[str, Rewritten]:
        """A layer's experts are all packed, or none is."""
        prefixes = [key.removesuffix("scales") for key in tensors if key.endswith(".scales")]
        inexact = {prefix.partition(_EXPERTS)[0] for prefix in prefixes if not self._fits(Stored(tensors, prefix))}
        return {
            f"{prefix}weight": Rewritten(
                [key for key in keys_under(tensors, prefix) if key != f"{prefix}bias"],
                partial(self._decoded, tensors, prefix),
            )
            for prefix in prefixes
            if prefix.partition(_EXPERTS)[0] in inexact
        }

    def _fits(self, stored: Stored) -> bool:
        return self._codes(stored.prefix).bits <= 4 and _fits_f16(stored.any("scales"), stored.any("biases"))

    def _decoded(self, tensors: Mapping[str, Tensor], prefix: str) -> Tensor:
        with reading(tensors, prefix) as stored:
            stored.taken.add("bias")
            codes, scales, offsets = self._planes(stored, (None,) * (_EXPERTS in prefix))
        return torch.addcmul(offsets.float()[..., None], codes, scales.float()[..., None]).flatten(-2)

    def _planes(self, stored: Stored, stack: tuple[None, ...] = ()) -> tuple[Tensor, Tensor, Tensor]:
        """The codes have an axis for a row's groups, and one for a group's columns."""
        own, words = self._codes(stored.prefix), stored.take("weight", (*stack, None, None), torch.uint32)
        groups, rest = divmod(words.shape[-1] * 32, own.bits * own.group_size)
        shape = *words.shape[:-1], groups + bool(rest)
        scales, offsets = (stored.take(name, shape, *FLOATS) for name in ("scales", "biases"))
        expect("the bits of a row beyond whole groups", rest, 0)
        return unpack(words, own.bits).view(*shape, own.group_size), scales, offsets

    def _codes(self, prefix: str) -> _Codes:
        own = self.layers.get(prefix[:-1], self.layers.get(f"{prefix[:-1]}_proj"))  # a stack is read as `up`, say
        return own if isinstance(own, _Codes) else self


def _fits_f16(*tensors: Tensor) -> bool:
    return all(torch.equal(one.half().to(one.dtype), one) for one in tensors)
