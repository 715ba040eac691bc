"""Measure quantplan beside its peers, and print each figure beside its target."""

import argparse
import json
import re
from pathlib import Path

from benchmarks import report, sections
from benchmarks.rows import Options


def main() -> None:
    names = f"Sections: {', '.join(sections.SECTIONS)}."
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__, epilog=names)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("--only", default="", metavar="REGEX", help="only the sections whose names match")
    parser.add_argument("--cases", default="", metavar="REGEX", help="only the cases whose names match")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--ggml", type=Path, metavar="FOLDER", help="where libggml is, a peer on the CPU")
    parser.add_argument(
        "--model", type=Path, nargs="+", default=(), metavar="FILE", help="GGUF files in F16, to encode"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures as they come")
    given = parser.parse_args()

    chosen = [name for name in sections.on(given.device) if re.search(given.only, name)]
    if not chosen:
        parser.error(f"--only matches none of {', '.join(sections.on(given.device))}")
    compiles = given.device == "cuda" and not given.no_compile
    options = Options(given.device, given.cases, compiles, given.ggml, tuple(given.model))
    for run in sections.measure(chosen, options):
        if given.json:
            given.json.write_text(json.dumps(run, ensure_ascii=False))
    print(report.tables(run), report.summary(run), sep="\n\n")
    if faults := report.faults(run):
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
