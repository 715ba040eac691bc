"""The `quantplan` command."""

import argparse
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from quantplan import __version__
from quantplan.cli import commands
from quantplan.cli.quantize.mixtures import CHOICES, FORMATS
from quantplan.core.names import GgufBlockFormat
from quantplan.runtime.errors import QuantPlanError

_MODEL = "a folder, a hub name or a GGUF file"
_TEXT = "plain UTF-8, or JSON Lines with text or chat messages"


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"expected at least {least}, got {text}")
        return int(text)

    return whole_number


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _path_or_hub_name(text: str) -> Path:
    """A `Path` drops a leading `./`, which would turn a folder that is missing into a hub name."""
    path = _path(text)
    return path.absolute() if text.startswith("./") and not path.exists() else path


def _format(text: str) -> str:
    """Refuse GGUF's formats for activations. Other names are checked once the kind of input is known."""
    if text.upper() in {*GgufBlockFormat} - {*CHOICES}:
        raise argparse.ArgumentTypeError(f"expected a format for weights, got {text!r}")
    return text


def _override(text: str) -> tuple[re.Pattern[str], str]:
    pattern, _, format = (part.strip() for part in text.rpartition("="))
    if not pattern or format.upper() not in FORMATS:
        raise argparse.ArgumentTypeError(f"expected REGEX=FORMAT with one of {', '.join(FORMATS)}, got {text!r}")
    try:
        return re.compile(pattern, re.IGNORECASE), format.upper()
    except re.error as error:
        raise argparse.ArgumentTypeError(f"expected a regular expression, got {pattern!r}: {error}") from None


def _parser() -> argparse.ArgumentParser:
    about = "Quantize, compare and merge models, and inspect the kernels that run them."
    parser = argparse.ArgumentParser("quantplan", description=about)
    parser.add_argument("--version", action="version", version=__version__)
    chooser = parser.add_subparsers(required=True, metavar="COMMAND")
    every: tuple[Callable[..., commands.Report], ...] = (
        commands.info,
        commands.skus,
        commands.explain,
        commands.verify,
        commands.warm,
    )
    every += commands.quantize, commands.compare, commands.merge
    parsers = [chooser.add_parser(one.__name__, help=one.__doc__, description=one.__doc__) for one in every]
    for command, one in zip(every, parsers, strict=True):
        one.set_defaults(command=command)
        one.add_argument("--json", action="store_true", help="print JSON rather than tables")
    _, skus, explain, verify, warm, quantize, compare, merge = parsers
    for one in (skus, explain, verify, warm, quantize, compare):
        names = "cpu, cuda or cuda:N" + ", or an architecture such as sm_90" * (one in (skus, explain, warm))
        one.add_argument("--device", help=f"{names}; by default the GPU, or else the CPU")
    for one in (skus, verify):
        one.add_argument("--op", help="such as dynamic_quantize or gelu_backward")
        one.add_argument("--element", help="f16, bf16, f32 or f64")
        one.add_argument("--category", help="quantization, unary_elementwise, gated_activation or gemm")
        one.add_argument("--match", default="", metavar="TEXT", help="only SKUs whose id holds this")
    verify.add_argument("--sample", type=_at_least(1), metavar="N", help="only so many, spread over ops and variants")
    verify.add_argument("--jobs", type=_at_least(1), metavar="N", help="processes; by default one for each core")
    explain.add_argument("file", type=_path, metavar="FILE")
    warm.add_argument("files", type=_path, nargs="+", metavar="FILE")
    for one in (explain, warm):
        one.add_argument("--max-workspace-bytes", type=_at_least(0), metavar="N")
        one.add_argument("--variant", help="pin a candidate")
        one.add_argument("--only-sm80", action="store_true", help="as with allow_sm90a=False")
    _add_quantize_arguments(quantize)
    compare.add_argument("model", type=_path_or_hub_name, metavar="MODEL", help=_MODEL)
    compare.add_argument("reference", type=_path_or_hub_name, metavar="REFERENCE", help="usually the dense model")
    compare.add_argument("--text", required=True, type=_path, metavar="FILE", help=_TEXT)
    for one, samples in (quantize, 128), (compare, 16):
        most = f"the most samples to read from the text; {samples} by default"
        one.add_argument("--samples", type=_at_least(1), default=samples, metavar="N", help=most)
        one.add_argument(
            "--length", type=_at_least(2), default=2048, metavar="N", help="tokens in a sample; 2048 by default"
        )
    merge.add_argument("source", type=_path_or_hub_name, metavar="MODEL", help=_MODEL)
    merge.add_argument("adapter", type=_path_or_hub_name, metavar="ADAPTER", help="PEFT's: a folder or a hub name")
    merge.add_argument("target", type=_path, metavar="OUTPUT", help="a folder")
    merge.add_argument("--seed", type=int, default=0, metavar="N", help="the seed of the stochastic rounding")
    return parser


def _add_quantize_arguments(quantize: argparse.ArgumentParser) -> None:
    quantize.add_argument("source", type=_path_or_hub_name, metavar="INPUT", help=f"a dense model: {_MODEL}")
    quantize.add_argument("target", type=_path, metavar="OUTPUT", help="a folder, or a file if the input is one")
    formats = (
        "for a folder: w4a16, w8a16, w8a8, fp8, nf4, mxfp4, mxfp8, nvfp4, or a GGUF format such as Q4_K; "
        f"for a GGUF file: {', '.join(CHOICES)}"
    )
    quantize.add_argument("--format", required=True, type=_format, metavar="NAME", help=formats)
    data = quantize.add_mutually_exclusive_group()
    data.add_argument("--calibration", type=_path, metavar="FILE", help=f"text for GPTQ: {_TEXT}")
    data.add_argument("--importance", type=_path, metavar="FILE", help="a file of llama-imatrix, GGUF or .dat")
    folder = quantize.add_argument_group("for a folder")
    groups = "weights that share a scale; for w4a16 by default 128, or 64 or 32 if only that divides every row"
    folder.add_argument("--group-size", type=_at_least(1), metavar="N", help=groups)
    folder.add_argument("--skip", action="append", default=[], metavar="PATTERN", help="layers to leave dense")
    folder.add_argument(
        "--include", action="append", default=[], metavar="PATTERN", help="more to pack, such as lm_head"
    )
    quantize.add_argument_group("for a GGUF file").add_argument(
        "--tensor-type",
        type=_override,
        action="append",
        default=[],
        metavar="REGEX=FORMAT",
        help="for the matrices whose names hold a match; of several, the first counts",
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if a guarantee is breached, or 2 for bad input, or 130 after Ctrl-C."""
    options = _parser().parse_args(arguments)
    try:
        report: commands.Report = options.command(options)
        print(json.dumps(report.data, indent=2) if options.json else report.text(), flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except QuantPlanError as error:
        print(f"quantplan: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print("quantplan:", f"{error.filename}: {error.strerror}" if error.filename else error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("quantplan:", f"{options.target}: interrupted" if "target" in options else "interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return int(report.breached)
