"""The benchmark's arithmetic and bookkeeping. Nothing here is timed."""

from pathlib import Path

import pytest
import torch

from benchmarks import report
from benchmarks.gemm import choices, targets
from benchmarks.gemm.formats import decoded, layer_of, random_planes
from benchmarks.gemm.operands import Dense, Packed
from benchmarks.gemm.points import Point
from benchmarks.rows import Notes, at_least, verdict
from benchmarks.serving import section
from tools.fit_cost_model import Sample, fit


def test_a_verdict_needs_a_target_and_a_measurement() -> None:
    assert verdict([])["met"] == ""
    assert verdict([at_least(1.2, 1, "dense")])["met"] == "yes"
    assert verdict([at_least(1.2, 1, "dense"), at_least(None, 0.8, "ggml")])["met"] == ""
    assert verdict([at_least(0.9, 1, "dense"), at_least(None, 0.8, "ggml")])["met"] == "no"


@pytest.mark.parametrize(("ours", "met"), [(True, "no"), (False, "yes")])
def test_only_our_own_failure_misses_a_target(ours: bool, met: str) -> None:
    notes = Notes()
    assert notes.attempt("it", lambda: 1 / 0, ours=ours) is None
    row = verdict([at_least(2, 1, "dense")], notes)
    assert (row["met"], row["faults" if ours else "notes"]) == (met, "it not measured: division by zero")


def test_the_target_runs_straight_in_log_m() -> None:
    assert targets.four_bit_mean("H100", 128) == pytest.approx(1.45)
    assert targets.four_bit_mean("H100", 181) == pytest.approx((1.45 + 1) / 2, abs=1e-3)
    assert targets.four_bit_mean("A100", 128) is None


def test_the_fit_recovers_the_coefficients_that_made_the_times() -> None:
    terms = [{"a": a, "b": b, "unused": 0} for a in (1, 5, 30) for b in (2, 9, 40)] * 5
    assert fit([Sample(one, 2 * one["a"] + 0.5 * one["b"]) for one in terms]) == pytest.approx(
        {"a": 2, "b": 0.5}, rel=0.01
    )
    assert fit([Sample(one, 50 * one["a"] - one["b"]) for one in terms])["b"] == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_problem_that_judges_select_has_its_own_name(device: str) -> None:
    assert len({choice.name for choice in choices.on(device)}) == len(choices.on(device))


@pytest.mark.parametrize("format", ["NF4", "Q4_0", "u4", "mxfp4", "nvfp4"])
def test_a_layer_has_the_values_of_its_planes(format: str) -> None:
    planes = random_planes(format, 8, 256, torch.bfloat16, "cpu")
    assert torch.equal(
        layer_of(format, 8, 256, planes).dequantize(torch.float32), decoded(format, **planes).view(8, 256)
    )


@pytest.mark.parametrize("format", ["NF4", "Q4_0", "u4", "mxfp4", "nvfp4"])
def test_a_gemm_is_checked_before_it_is_timed(format: str) -> None:
    point, packed = Point(format, "f32", 1, 8, 256), Packed(format, Dense("f32", 1, 8, 256, "cpu"))
    assert packed.forward(point, point.plan("cpu"))
    packed.copies[0]["weight"].view(-1)[4:12] ^= 0x35
    with pytest.raises(ArithmeticError, match="a wrong result"):
        packed.forward(point, point.plan("cpu"))


def test_publishing_replaces_only_complete_sections(tmp_path: Path) -> None:
    def run(time: float, cases: str = "", **endings: dict[str, object]) -> dict[str, object]:
        sections = {name: {"rows": [{"case": "one", "µs": time}], **ending} for name, ending in endings.items()}
        return {"card": "cpu", "machine": "here", "date": "today", "cases": cases, "sections": sections}

    done = {"seconds": 1}
    report.publish(run(1.0, a=done, b=done, c=done), tmp_path)
    report.publish(run(2.0, a=done, b={"failure": "a fault"}), tmp_path)
    report.publish(run(3.0, "some", c=done), tmp_path)
    lines = [path.read_text(encoding="utf-8").splitlines()[1] for path in sorted(tmp_path.glob("cpu/*.csv"))]
    assert lines == ["one,2.00,here,today", "one,1.00,here,today", "one,1.00,here,today"]


def test_vllm_is_held_to_dense_and_to_the_better_of_its_own_kernels() -> None:
    speeds = {"dense": 100, "Marlin": 210, "Machete": 180, "u4": 230, "NF4": 230}
    figures = {name: {"decode, batch 1": speed, "start-up": 24000 / speed} for name, speed in speeds.items()}
    rows = {row["case"]: row["met"] for row in section.rows(figures, {name: Notes() for name in speeds}, "H100")}
    assert [rows[f"decode, batch 1, {name}"] for name in ("Marlin", "u4", "NF4")] == ["", "no", "yes"]
    assert (rows["prefill, u4"], rows["u4"]) == ("", "yes")
