"""What each release promised still holds. `tools/pin_release.py` wrote the folders, which are never edited."""

import io
import json
import pickle
from collections.abc import Hashable
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import load
from tools.public_interface import OPTIONAL, REQUIRED, build, commands, describe, promised, schemas

FOLDER = Path(__file__).parent
VERSIONS = sorted(path.parent.name for path in FOLDER.glob("*/interface.json"))
AT_LEAST = {"f16": {"f16", "f32", "f64"}, "bf16": {"bf16", "f32", "f64"}, "f32": {"f32", "f64"}, "f64": {"f64"}}
AT_LEAST["fp8e4m3"] = {"fp8e4m3", *AT_LEAST["f16"]}
NOT_YET = {("0.1.0", "folders.pickle"), ("0.1.0", "weights.pickle"), ("0.2.0", "weights.pickle")}  # nothing to store

each_version = pytest.mark.parametrize("version", VERSIONS)


@cache
def pinned(version, file):
    return (json if file.endswith(".json") else pickle).loads((FOLDER / version / file).read_bytes())


def each_entry(file):
    cases = [
        pytest.param(name, entry, id=f"{version}-{name}")
        for version in VERSIONS
        if (version, file) not in NOT_YET
        for name, entry in pinned(version, file).items()
    ]
    return pytest.mark.parametrize(("name", "old"), cases)


def assert_takes_the_same_calls(new, old):
    assert not old.keys() - new.keys()
    positional = [name for name, (kind, _) in old.items() if "POSITIONAL" in kind]
    assert list(new)[: len(positional)] == positional
    for name, (kind, default) in new.items():
        old_kind, old_default = old.get(name, (kind, OPTIONAL))
        assert kind == old_kind or (kind == "POSITIONAL_OR_KEYWORD" and old_kind.endswith("_ONLY")), name
        assert old_default in (REQUIRED, default) or (old_default == OPTIONAL and default != REQUIRED), name


def assert_same(opened, fresh):
    assert type(opened) is type(fresh)
    if isinstance(fresh, Exception):
        assert (str(opened), vars(opened)) == (str(fresh), vars(fresh))
        return
    assert opened == fresh
    assert not isinstance(fresh, Hashable) or hash(opened) == hash(fresh)
    assert pickle.loads(pickle.dumps(opened)) == fresh


def assert_result(actual, expected, tolerance):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if tolerance is None:
        assert actual.tobytes() == expected.tobytes()
    else:
        assert np.all(abs(actual.astype(np.float64) - expected) <= tolerance)


def loosened(new, old):
    """The claims of `old` that `new` does not make."""
    kept = {name: getattr(new, name) is True for name, claimed in old.items() if claimed is True}
    for name in ("math_precision", "accumulator"):
        kept[name] = getattr(new, name) in AT_LEAST.get(old[name], {old[name]})
    for name in ("max_ulp", "max_relative_error"):
        kept[name] = old[name] is None or (getattr(new, name) is not None and getattr(new, name) <= old[name])
    # This one is an alternative to `max_ulp`, so to have none is tightest.
    kept["max_abs_error"] = old["max_ulp"] is None or (new.max_abs_error or 0) <= (old["max_abs_error"] or 0)
    assert all(name in kept or claimed in (False, None) for name, claimed in old.items()), "a claim is not compared"
    return [name for name, holds in kept.items() if not holds]


@pytest.mark.parametrize(
    ("claim", "weaker"),
    [
        *((name, False) for name in ("deterministic", "bit_stable_on_same_hardware", "bit_exact_across_backends")),
        *(("bit_stable_at_any_address", one) for one in (False, None)),
        *((name, "f16") for name in ("math_precision", "accumulator")),
        *((name, one) for name in ("max_ulp", "max_relative_error") for one in (1, None)),
        ("max_abs_error", 1),
    ],
)
def test_each_weaker_claim_is_noticed(claim, weaker):
    exact = qp.select(qp.QuantizeDescriptor(kind="per_tensor", element="f32", shape=(1,)), device="sm_90")
    old = exact.precision_guarantee.model_copy(update={"bit_stable_at_any_address": True, "max_relative_error": 0.5})
    assert loosened(old.model_copy(update={claim: weaker}), old.model_dump(mode="json")) == [claim]


def test_a_release_is_pinned():
    assert VERSIONS


@each_entry("interface.json")
def test_names_keep_their_signatures(name, old):
    assert name in promised() or isinstance(promised().get(name.rpartition(".")[0]), type)
    thing = build(name)
    new = describe(thing)
    assert set(old.get("bases", ())) <= set(new.get("bases", ()))
    assert set(old.get("attributes", ())) <= {*new.get("attributes", ()), *dir(thing)}
    assert old.get("members", {}).items() <= new.get("members", {}).items()
    assert new.get("length") == old.get("length"), "a named tuple that grows no longer unpacks"
    if "parameters" in old:
        assert_takes_the_same_calls(new["parameters"], old["parameters"])


@each_entry("commands.json")
def test_commands_keep_their_flags(name, old):
    assert_takes_the_same_calls(commands()[name], old)


def arguments_of(schema):
    """The positional arguments, and those that are only keywords."""
    return [
        [(one.name, str(one.type), one.default_value) for one in schema.arguments if one.kwarg_only == kind]
        for kind in (False, True)
    ]


@each_version
def test_torch_ops_keep_their_schemas(version):
    current, parse = schemas(), torch._C.parse_schema
    for name, old in pinned(version, "schemas.json").items():
        now, then = parse(current[name]), parse(old)
        (new, keywords), (kept, kept_keywords) = map(arguments_of, (now, then))
        assert (new[: len(kept)], {*keywords} >= {*kept_keywords}) == (kept, True), f"{old} became {current[name]}"
        known = {one.name for one in then.arguments}
        assert all(one.has_default_value() for one in now.arguments if one.name not in known), current[name]
        assert [str(one.type) for one in now.returns] == [str(one.type) for one in then.returns]


@each_entry("descriptors.json")
def test_saved_descriptors_open(name, old):
    fresh = build(name)
    assert_same(qp.read_descriptor(old), fresh)
    assert_same(type(fresh).model_validate_json(old), fresh)


@each_entry("values.pickle")
def test_pickles_open(name, old):
    assert_same(pickle.loads(old), build(name))


@each_entry("plans.pickle")
def test_pickled_plans_give_their_results(name, old):
    plan, name = pickle.loads(old["plan"]), name.split()[0]
    assert type(plan) is build(f"qp.{name}Plan")
    assert_same(plan.descriptor, build(old["source"]))
    assert_same(plan.preference, qp.PlanPreference())
    assert all(hasattr(plan, attribute) for attribute in describe(type(plan))["attributes"])
    outputs = {operand: np.zeros_like(expected) for operand, (expected, _) in old["outputs"].items()}
    args = build(f"qp.{name}Args")(**old["inputs"], **outputs)
    plan.run(args, workspace=np.empty(plan.workspace_size, np.uint8))
    for operand, output in outputs.items():
        assert_result(output, *old["outputs"][operand])


@each_entry("models.pickle")
@pytest.mark.parametrize("saved", ["state", "model"])
def test_saved_models_give_their_results(name, old, saved):
    state = torch.load(io.BytesIO(old["state"]), weights_only=True)
    if saved == "model":
        model = torch.load(io.BytesIO(old["model"]), weights_only=False)
    else:
        model = torch.nn.Sequential(build(name)).eval()
        model.load_state_dict(state)
    x, *others = map(torch.tensor, [old["input"], *old.get("others", ())])
    x.requires_grad_(x.is_floating_point())
    assert_result(model[0](x, *others).detach().numpy(), *old["output"])
    assert {attribute: getattr(model[0], attribute) for attribute in old["attributes"]} == old["attributes"]
    assert repr(model[0]) == repr(build(name))
    assert state.keys() <= model.state_dict().keys()
    model.load_state_dict(state)
    assert model[0].train()(x, *others).requires_grad == x.requires_grad


@each_entry("weights.pickle")
def test_pickled_weights_give_their_results(name, old):
    weight, fresh = torch.load(io.BytesIO(old["weight"]), weights_only=False), build(name)
    for attribute in "format", "shape", "dtype":
        assert getattr(weight, attribute) == getattr(fresh, attribute)
    assert_result(weight.dequantize().detach().numpy(), old["values"], None)
    ids = None if old["expert_ids"] is None else torch.tensor(old["expert_ids"])
    assert_result(qt.packed_linear(torch.tensor(old["input"]), weight, expert_ids=ids).detach().numpy(), *old["output"])


@each_entry("folders.pickle")
def test_saved_folders_give_their_logits(name, old, tmp_path):
    for file, content in old["files"].items():
        (tmp_path / file).write_bytes(content)
    assert_result(load(tmp_path)(torch.tensor(old["input"])).logits.detach().numpy(), *old["output"])


@each_version
@pytest.mark.parametrize("device", ["cpu", "sm_80", "sm_89", "sm_90"])
def test_no_guarantee_is_looser(version, device):
    problems = dict(pinned(version, "guarantees.json"))
    distinct = problems.pop("distinct")
    looser = [
        (desc, claims)
        for source, devices in problems.items()
        if device in devices
        for desc, index in zip(build(source), devices[device], strict=True)
        if (claims := loosened(qp.select(desc, device=device).precision_guarantee, distinct[index]))
    ]
    assert not looser
