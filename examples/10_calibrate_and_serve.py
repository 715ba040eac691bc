"""From a dense model to a served one: calibrate it to 4 bits, see what that lost, write it, and hand it to vLLM."""

import argparse
import shlex
import shutil
import subprocess
from pathlib import Path

from transformers import AutoTokenizer

import quantplan as qp
from quantplan.transformers import QuantplanConfig, calibrate, compare, export, load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub name, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("text", type=Path, help="plain UTF-8, like what the model will read; 50 KB will do")
    parser.add_argument("output", type=Path, help="a folder")
    parser.add_argument("--group-size", type=int, default=64, help="it must divide the width of every layer")
    parser.add_argument("--serve", action="store_true", help="run vLLM, and not only print its command")
    options = parser.parse_args()
    if options.serve and not shutil.which("vllm"):
        parser.error("--serve needs vLLM")
    if options.output.resolve() == Path(options.model).expanduser().resolve():
        parser.error("the output would replace the dense model")
    try:
        text = options.text.read_text("utf-8-sig")
        seen, held_back = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]
        config, dense = QuantplanConfig("w4a16", group_size=options.group_size), load(options.model)
        model = calibrate(dense, config, [seen])  # on a GPU if there is one, which need hold only one block
        for name, one in ("Rounded to nearest", load(options.model, quantization_config=config)), ("Calibrated", model):
            found = compare(one, dense, [held_back])
            print(f"{name}: KL divergence {found.kl:.4f}, perplexity {found.perplexity:.2f}")
        print(f"Dense: perplexity {found.reference_perplexity:.2f}")
        export(model, options.output)
        AutoTokenizer.from_pretrained(options.model).save_pretrained(options.output)
    except (qp.QuantPlanError, OSError, ValueError) as error:
        parser.error(" ".join(str(error).split()))

    # The folder is compressed-tensors, so without the option vLLM serves it on its own kernels.
    command = ["vllm", "serve", str(options.output.resolve()), "--quantization", "quantplan", "--host", "127.0.0.1"]
    print(shlex.join(command), flush=True)
    if options.serve:
        raise SystemExit(subprocess.run(command).returncode)


if __name__ == "__main__":
    main()
