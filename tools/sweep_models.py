"""Put every architecture that transformers can build small through `load`, quantizing, saving and export.

A model's weights are exact in `w8a16`, so at each step its outputs must be the dense model's. Each runs in a process of
its own. Results are added to a file, and those in it are not run again. `--table` writes docs/model-types.md from it.
"""

import argparse
import gc
import json
import multiprocessing
import textwrap
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from quantplan import QuantPlanError
from quantplan.transformers import QuantplanConfig, export, load
from tools.small_models import output_of, small_models

PAGE, SECONDS, MOST_ERROR = Path(__file__).parents[1] / "docs/model-types.md", 300, 1e-3
_DIED = "the process died or ran out of time"
TASKS = {  # a model type counts under the first that has it
    "Vision-language": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "Speech to text": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "Sequence to sequence": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "Causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "Classifier": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "Encoder": modeling_auto.MODEL_MAPPING_NAMES,
}


def _differs(got: Tensor, expected: Tensor) -> bool:
    return got.shape != expected.shape or not (got - expected).norm() <= MOST_ERROR * expected.norm()


def _save_dense(kind: Any, folder: Path) -> Tensor:
    """Return the output of a small model that transformers itself can run, save and open again."""
    errors = []
    for build in small_models(kind):
        try:
            expected = output_of(model := build())
            model.save_pretrained(folder)
            for one in (again := kind.from_pretrained(folder)).parameters():
                one.data = one.data + (one.data * torch.randn(one.shape) * 2**-22).to(one.dtype)
            if not expected.std() > 0 or _differs(output_of(again), expected):
                raise ValueError("its output is constant, or is another after saving and a change of a few roundings")
        except Exception as error:
            errors.append(error)
        else:
            return expected
    raise errors[0]


def _reopened(folder: Path) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Yield each step's name, and what opens the model that it leaves. `export` may refuse, and leave none."""
    yield "loading it dense", lambda: load(folder / "dense")
    quantized = cache(lambda: load(folder / "dense", quantization_config=QuantplanConfig("w8a16")))
    yield "quantizing", quantized
    yield "saving", lambda: quantized().save_pretrained(folder / "saved") or load(folder / "saved")
    yield "exporting", lambda: load(folder / "exported") if _exports(quantized(), folder / "exported") else None


def _exports(model: Any, folder: Path) -> bool:
    with suppress(QuantPlanError):
        export(model, folder, only_vllm=True)
    return folder.exists()


def results_of(name: str, folder: Path) -> Iterator[dict[str, Any]]:
    """Yield, before each step, the result that stands if the process dies in it. `name` is that of a class."""
    step, outcome = "building", "unbuilt"
    try:
        yield {"outcome": outcome, "why": _DIED}
        expected, outcome = _save_dense(kind := getattr(transformers, name), folder / "dense"), "crashed"
        for step, opened in _reopened(folder):
            yield {"outcome": outcome, "why": f"{step}: {_DIED}"}
            if (model := opened()) is not None and (type(model) is not kind or _differs(output_of(model), expected)):
                yield {"outcome": "wrong", "why": step}
                return
        yield {"outcome": "runs", "exports": model is not None}
    except QuantPlanError as error:
        yield {"outcome": "refused", "why": f"{step}: {error}".replace(str(folder), "")}
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        yield {"outcome": outcome, "why": f"{step}: {error!r:.300} at {Path(place.filename).name}:{place.lineno}"}


def _result(name: str) -> dict[str, Any]:
    context = multiprocessing.get_context("fork")
    results, report = context.Pipe(duplex=False)
    with TemporaryDirectory() as folder:
        (child := context.Process(target=lambda: [*map(report.send, results_of(name, Path(folder)))])).start()
        child.join(SECONDS)
        child.kill()
    result: dict[str, Any] = {}
    while results.poll():
        result = results.recv()
    return result


def _cases() -> dict[str, tuple[str, str]]:
    """Return the task and the class for each model type."""
    cases: dict[str, tuple[str, str]] = {}
    for task, names in TASKS.items():
        for model_type, name in names.items():
            cases.setdefault(model_type, (task, name if isinstance(name, str) else name[0]))
    return dict(sorted(cases.items(), key=lambda case: case[1][0] != "Causal"))


def _page(results: dict[str, dict[str, Any]]) -> str:
    outcomes = "runs", "refused", "wrong", "crashed", "unbuilt"
    about = f"""
        `python -m tools.sweep_models` wrote this page with transformers {transformers.__version__}. It builds a small
        model of each type, with random weights that `w8a16` holds exactly. The model is opened with `load`, quantized
        while loading, saved, exported and opened again, and each time its outputs must be within {MOST_ERROR:.1%} of
        the dense model's. Most vision-language models get only text. The tool could not make or feed a small model
        of the untried types, which says nothing of whether they open.
    """
    lines = ["# Model types", "", textwrap.fill(" ".join(about.split()), 124), ""]
    lines += ["| Task | Run | Refused | Wrong | Crash | Untried |", "|---|---|---|---|---|---|"]
    for task in TASKS:
        counts = Counter(one["outcome"] for one in results.values() if one["task"] == task)
        lines.append(f"| {task} | {' | '.join(str(counts[one]) for one in outcomes)} |")
    lines += ["", "## Those that run", "", "`export` refuses those with a *, even with `only_vllm=True`."]
    for task in TASKS:
        runs = [(name, one) for name, one in sorted(results.items()) if (one["task"], one["outcome"]) == (task, "runs")]
        names = ", ".join(f"`{name}`" + "*" * (not one["exports"]) for name, one in runs)
        lines += ["", textwrap.fill(f"**{task}:** {names}", 124, break_on_hyphens=False)]
    lines += ["", "## Those that do not", "", "| Type | What happens |", "|---|---|"]
    failures = ((name, one) for name, one in sorted(results.items()) if one["outcome"] in outcomes[1:-1])
    return "\n".join([*lines, *(f"| `{name}` | {one['outcome']} when {one['why']} |" for name, one in failures), ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a file with a line of JSON for each model type")
    parser.add_argument("again", nargs="*", help="model types or outcomes to run again, in place of the rest")
    parser.add_argument("--table", action="store_true")
    arguments, cases = parser.parse_args(), _cases()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    warnings.simplefilter("ignore")
    with TemporaryDirectory() as folder:  # so that no process has to import what they all need
        list(results_of("LlamaForCausalLM", Path(folder)))
    gc.freeze()
    with arguments.results.open("a+", buffering=1) as file:
        file.seek(0)
        results = {one["type"]: one for one in map(json.loads, file)}
        for model_type, (task, name) in cases.items():
            outcome = results.get(model_type, {}).get("outcome")
            if {model_type, outcome} & {*arguments.again} if arguments.again else outcome is None:
                results[model_type] = {"type": model_type, "task": task, **_result(name)}
                print(json.dumps(results[model_type]), file=file)
    print(dict(Counter(one["outcome"] for one in results.values())))
    if arguments.table:
        PAGE.write_text(_page(results))


if __name__ == "__main__":
    main()
