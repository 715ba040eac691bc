"""Chat with a quantized language model. An empty line ends it."""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer, TextStreamer

import quantplan as qp
from quantplan.transformers import QuantplanConfig, load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, a hub name or a .gguf file")
    parser.add_argument("--format", help="quantize a dense model while it loads, such as to nf4 or w4a16")
    parser.add_argument("--tokens", type=int, default=256, help="the most in an answer")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    try:
        config = options.format and QuantplanConfig(options.format)
        model = load(options.model, device=options.device, quantization_config=config)
        file = Path(options.model).expanduser()
        source, gguf_file = (file.parent, file.name) if file.is_file() else (options.model, None)
        tokenizer = AutoTokenizer.from_pretrained(source, gguf_file=gguf_file)
    except (qp.QuantPlanError, OSError, ValueError) as error:
        parser.error(" ".join(str(error).split()))
    if not tokenizer.chat_template:
        parser.error(f"{options.model} has no chat template")

    print(f"{model.num_parameters():,} weights in {model.get_memory_footprint() / 2**20:,.0f} MiB")
    turns, streamer = [], TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    while print("> ", end="", flush=True) or (question := sys.stdin.readline().strip()):
        turns.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt").to(model.device)
        answer = model.generate(**prompt, max_new_tokens=options.tokens, streamer=streamer)
        text = tokenizer.decode(answer[0, prompt.input_ids.numel() :], skip_special_tokens=True)
        turns.append({"role": "assistant", "content": text})


if __name__ == "__main__":
    main()
