"""The generated reference and stubs, and the annotations that repeat by hand what the code knows."""

from typing import Literal, get_args, get_origin, get_type_hints

import pytest

import quantplan as qp
import quantplan.torch as qt
from quantplan.core import vocabulary
from quantplan.core.op import OPS
from quantplan.interop.elements import FLOATS, ElementLike, FloatLike
from quantplan.ops.gated import GatedKindLike
from tests.support.harness import ROOT
from tools import write_api

ENUM_ALIASES = [GatedKindLike, *(alias for name, alias in vars(vocabulary).items() if name.endswith("Like"))]


def literals(alias):
    return [value for part in get_args(alias) if get_origin(part) is Literal for value in get_args(part)]


def test_the_generated_files_are_current():
    for path, text in write_api.files().items():
        assert (ROOT / path).read_text(encoding="utf-8") == text, f"{path} is stale: run `make api`"


def test_every_field_has_a_description():
    kinds = [kind for op in OPS.values() for kind in (op.descriptor, op.args)]
    kinds += [qp.Cost, qp.KernelSku, qp.Operand, qp.PlanPreference, qp.PrecisionGuarantee, qp.TensorRef]
    assert [field.path for kind in kinds for field in write_api.fields(kind) if not write_api.described(field)] == []


@pytest.mark.parametrize("module", ["quantplan", "quantplan.functional", "quantplan.torch", "quantplan.transformers"])
def test_every_public_name_has_a_description(module):
    things = write_api.public(module)
    assert [name for name, thing in things.items() if not write_api.described(write_api.source_of(thing))] == []


@pytest.mark.parametrize("alias", ENUM_ALIASES, ids=lambda alias: get_args(alias)[0].__name__)
def test_literals_are_their_enums_values(alias):
    assert literals(alias) == list(get_args(alias)[0])


@pytest.mark.parametrize(("alias", "elements"), [(FloatLike, FLOATS), (ElementLike, qp.ElementKind)])
def test_literals_spell_every_element_and_no_other(alias, elements):
    assert set(literals(alias)) >= set(elements) == set(map(qp.ElementKind, literals(alias)))


@pytest.mark.parametrize("module", [qp.functional, qt], ids=["functional", "torch"])
def test_a_functions_keywords_are_its_descriptors_fields(module):
    ops = {op.name: op for op in OPS.values()}
    for op in (ops[name] for name in qp.functional.__all__ if name.islower()):
        (keywords,) = get_args(get_type_hints(getattr(module, op.name))["fields"])
        assert get_type_hints(keywords).keys() == op.descriptor.model_fields.keys() - {"variable_m"}, op.name
