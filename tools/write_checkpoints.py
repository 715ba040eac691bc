"""Write the tiny models of tests/transformers/checkpoints with their makers' tools.

Each gets an `expected.json`, with a fingerprint of every weight as its maker decodes it, and some logits of that model.
"""

import argparse
import json
import shutil
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from tests.support.language_models import bytewise_tokenizer, fingerprint, logits, tiny
from tools.makers import by_auto_round, by_gptqmodel, by_mlx, by_modelopt

FOLDER = Path(__file__).parents[1] / "tests/transformers/checkpoints"
MAKERS = {
    "gptq": partial(by_auto_round, format="auto_gptq", group_size=32, sym=True),
    "gptq-act-order": partial(by_gptqmodel, bits=4, group_size=32, sym=False, desc_act=True),
    "gptq-v2-mixed": partial(
        by_gptqmodel,
        bits=8,
        group_size=-1,
        sym=False,
        act_group_aware=False,
        format="gptq_v2",
        dynamic={r".*\.mlp\..*": {"bits": 4, "group_size": 32}},
    ),
    "gptq-8-bits": partial(by_gptqmodel, bits=8, group_size=32, sym=False, desc_act=True),
    "awq": partial(by_auto_round, format="auto_awq", group_size=32, sym=False),
    "gptq-2-bits": partial(by_auto_round, format="auto_gptq", bits=2, group_size=32, sym=True),
    "gptq-3-bits": partial(by_gptqmodel, bits=3, group_size=32, sym=False, desc_act=True),
    "auto-round": partial(
        by_auto_round,
        format="auto_round",
        bits=3,
        group_size=32,
        sym=False,
        layer_config={"model.layers.0.mlp.down_proj": {"bits": 8}, "self_attn": {"bits": 2, "group_size": 64}},
    ),
    "modelopt-fp8": partial(by_modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(by_modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "mlx": partial(by_mlx, quant_predicate=lambda name, _: "o_proj" not in name or {"bits": 8, "group_size": 32}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=MAKERS)
    for name in parser.parse_args().names:
        with TemporaryDirectory() as scratch, chdir(scratch):  # the tools leave files behind
            dense, written = Path(scratch, "dense"), Path(scratch, "written")
            tiny("qwen2", torch.float16, tie_word_embeddings=True).save_pretrained(dense)
            bytewise_tokenizer().save_pretrained(dense)
            theirs = MAKERS[name](dense, written)
            (kept := FOLDER / name).mkdir(parents=True, exist_ok=True)
            for file in ("config.json", "model.safetensors"):
                shutil.copyfile(written / file, kept / file)
        weights = {name: fingerprint(one.weight) for name, one in theirs.named_modules() if name.endswith("_proj")}
        expected = {"weights": weights, "logits": logits(theirs)[0, -1, :16].tolist()}
        (kept / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
