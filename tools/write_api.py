"""Write the API reference, and the stubs that spell out for editors the names that are only made at run time.

Run as `make api`. The text comes from the docstrings and annotations in the source.
"""

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import EnumType
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, get_args

import griffe

import quantplan as qp
from quantplan.core import names
from quantplan.core.op import OPS, Op
from quantplan.interop import elements

ROOT = Path(__file__).parents[1]
ADAPTERS = "quantplan.functional", "quantplan.torch", "quantplan.torch.compat", "quantplan.transformers"
ELEMENT_TYPES = "FloatLike", "ElementLike"
NOTICE = "Written by `make api`, from the source."
INTRODUCTION = """\
[Plans](plans.md) shows these names at work, the [specs](../specs) have each op's exact rules, and the
[glossary](glossary.md) has the words. Fields are keywords, and one whose type is an enum takes its values as strings.
An Args field takes a NumPy, torch or CuPy array, or a `TensorRef`; `?` marks one that may be left out."""
DESCRIPTOR_FIELDS = {name for op in OPS.values() for name in op.descriptor.model_fields}


@cache
def package() -> griffe.Module:
    """The source as it is written. The stubs are left unread, since they are what is being made."""
    loader = griffe.GriffeLoader(search_paths=[ROOT])
    loader.finder.extensions_set = {".py"}
    return loader.load("quantplan")


def at(path: str) -> Any:
    return package()[path.removeprefix("quantplan.")] if path.startswith("quantplan.") else None


def source_of(thing: Any) -> Any:
    return at(f"{thing.__module__}.{thing.__qualname__.partition('[')[0]}")  # pydantic names a generic `Base[X]`


def described(source: Any) -> str:
    """The docstring in one line."""
    return " ".join(source.docstring.value.split()) if source.docstring else ""


def members(kind: type) -> dict[str, Any]:
    """The public members that a class has from this package, those of its bases first."""
    ours = [source_of(base) for base in reversed(kind.__mro__) if base.__module__.startswith("quantplan.")]
    return {name: one for base in ours for name, one in base.members.items() if not name.startswith("_")}


def fields(kind: type) -> list[griffe.Attribute]:
    """Of a pydantic model or a dataclass."""
    own = getattr(kind, "model_fields", None) or kind.__dataclass_fields__
    return [members(kind)[name] for name in own if not name.startswith("_")]


def accepted(annotation: Any) -> str:
    """What an annotation lets a caller give, with aliases spelled out and pydantic's marks left off."""
    match annotation:
        case griffe.ExprSubscript(left=left, slice=inner):
            parts = inner.elements if isinstance(inner, griffe.ExprTuple) else [inner]
            if str(left) in ("Accepts", "Annotated", "Required"):
                return accepted(parts[0])
            if str(left) == "Literal":
                return " | ".join(map(str, parts)).replace("'", '"')
        case griffe.ExprBinOp(left=left, right=right):
            return f"{accepted(left)} | {accepted(right)}"
        case griffe.ExprName(name=name) if (alias := at(annotation.canonical_path)) and alias.is_attribute:
            value = getattr(import_module(alias.parent.path), name)
            if isinstance(value, TypeVar):
                return ""
            if name in ELEMENT_TYPES:
                return name
            return get_args(value)[0].__name__ if name.endswith("Like") else accepted(alias.value)
    return str(annotation)


def default(value: Any) -> str:
    """`default(x)` is how a field that `Accepts` has one."""
    return re.sub(r"^default\((.*)\)$", r"\1", str(value)).replace("'", '"')


def code(text: str) -> str:
    return f"`{text}`" if text else ""


def table(heads: tuple[str, ...], rows: Iterable[Iterable[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (heads, ["---"] * len(heads), *rows)]
    return "\n".join(f"| {line} |" for line in lines)


def field_table(attributes: Iterable[griffe.Attribute]) -> str:
    rows = [
        (code(one.name), code(accepted(one.annotation)), code(default(one.value or "")), described(one))
        for one in attributes
    ]
    if not any(row[2] for row in rows):
        return table(("Field", "Type", "Meaning"), [(name, kind, meaning) for name, kind, _, meaning in rows])
    return table(("Field", "Type", "Default", "Meaning"), rows)


def keywords(typed_dict: griffe.Class) -> list[str]:
    """An op's optional fields are left to its own section."""
    keys = typed_dict.all_members
    required = [name for name, one in keys.items() if str(one.annotation).startswith("Required[")]
    return [*required, *(f"{name}=…" for name in keys if name not in (*required, *DESCRIPTOR_FIELDS)), "**fields"]


def signature(name: str, function: griffe.Function) -> str:
    positional, named = [], []
    for one in function.parameters:
        if one.kind is griffe.ParameterKind.var_keyword:
            typed = str(one.annotation).startswith("Unpack[")
            named += keywords(at(one.annotation.slice.canonical_path)) if typed else [f"**{one.name}"]
        elif one.name not in ("self", "cls"):
            group = named if one.kind is griffe.ParameterKind.keyword_only else positional
            group.append(one.name if one.default is None else f"{one.name}={default(one.default)}")
    star = ["*"] if named and not named[0].startswith("**") else []
    says_nothing = re.fullmatch(r"Any|None|Self|[A-Z]", str(function.returns))
    return f"{name}({', '.join(positional + star + named)})" + ("" if says_nothing else f" -> {function.returns}")


def link(op: Op) -> str:
    stem = op.plan.__name__.removesuffix("Plan")
    return f"[`{stem}`](#{stem.lower()})"


def function_table(functions: Iterable[tuple[str, griffe.Function]]) -> str:
    fields_of = {op.name: f" Fields: {link(op)}." for op in OPS.values()}
    rows = [(code(signature(name, one)), described(one) + fields_of.get(name, "")) for name, one in functions]
    return table(("Call", "Meaning"), rows) if rows else ""


def class_section(kind: type) -> Iterator[str]:
    yield f"### `{kind.__name__}`"
    found = {name: one for name, one in members(kind).items() if one.docstring and not name.startswith("model_")}
    attributes = [one for one in found.values() if one.is_attribute]
    if not attributes:  # so nothing else says how it is made
        yield code(signature(kind.__name__, source_of(kind.__init__)))
    yield from (described(source_of(kind)), field_table(attributes) if attributes else "")
    yield function_table((f".{name}", one) for name, one in found.items() if one.is_function)


def op_section(op: Op, seen: dict[tuple[str, ...], str]) -> Iterator[str]:
    """Fields that an earlier descriptor has as well are not given again."""
    stem = op.plan.__name__.removesuffix("Plan")
    yield from (f"### `{stem}`", f"{described(source_of(op.plan))} {described(source_of(op.descriptor))}")
    own = fields(op.descriptor)
    paths = tuple(one.path for one in own)
    shared = max((known for known in seen if paths[: len(known)] == known), key=len, default=())
    seen.setdefault(paths, link(op))
    like = f" the fields of {seen[shared]}" if shared else ""
    if shared == paths:
        yield f"`{stem}Descriptor` has{like}."
    else:
        yield from (f"`{stem}Descriptor` has{like}{', and' if like else ''}:", field_table(own[len(shared) :]))
    yield f"`{stem}Args`: {described(source_of(op.args))}"
    yield table(("Operand", "Meaning"), [(code(f.name + "?" * bool(f.value)), described(f)) for f in fields(op.args)])


def enum_table(enums: Iterable[EnumType]) -> str:
    rows = [(code(kind.__name__), ", ".join(map(code, kind)), described(source_of(kind))) for kind in enums]
    for name in ELEMENT_TYPES:
        spellings = [
            one for part in get_args(getattr(elements, name)) for one in get_args(part) if isinstance(one, str)
        ]
        rows.append((code(name), ", ".join(map(code, spellings)), "Or an `ElementKind`, or a NumPy or torch dtype."))
    return table(("Type", "Values", "Meaning"), rows)


def public(module: str) -> dict[str, Any]:
    imported = import_module(module)
    return {name: getattr(imported, name) for name in sorted(imported.__all__) if callable(getattr(imported, name))}


def module_section(things: dict[str, Any]) -> Iterator[str]:
    classes = [one for one in things.values() if isinstance(one, type)]
    yield function_table((name, source_of(one)) for name, one in things.items() if one not in classes)
    if tuples := [kind for kind in classes if issubclass(kind, tuple)]:
        rows = [(code(f"{kind.__name__}({', '.join(kind._fields)})"), described(source_of(kind))) for kind in tuples]
        yield table(("Result", "Meaning"), rows)
    for kind in classes:
        if kind not in tuples:
            yield from class_section(kind)


def reference() -> Iterator[str]:
    ops = sorted(OPS.values(), key=lambda op: (op.plan.__module__, source_of(op.plan).lineno))
    of_ops = {kind for op in ops for kind in (op.descriptor, op.args, op.plan)}
    rest = {name: one for name, one in public("quantplan").items() if one not in of_ops}
    enums = [one for one in rest.values() if isinstance(one, EnumType)]
    errors = [one for one in rest.values() if isinstance(one, type) and issubclass(one, Exception)]

    yield from ("# API reference", f"<!-- {NOTICE} -->", INTRODUCTION, "## `quantplan`")
    yield from module_section({name: one for name, one in rest.items() if one not in (*enums, *errors)})
    yield from ("### Enums and element types", enum_table(enums), "### Errors")
    yield table(("Error", "Meaning"), [(code(kind.__name__), described(source_of(kind))) for kind in errors])
    yield from ("## Ops", "Each op `X` is three names in `quantplan`: `XDescriptor`, `XArgs` and `XPlan`.")
    seen: dict[tuple[str, ...], str] = {}
    for op in ops:
        yield from op_section(op, seen)
    for module in ADAPTERS:
        yield from (f"## `{module}`", described(at(module)))
        yield from module_section(public(module))
    yield from ("## `quantplan.jax`", f"{described(at('quantplan.jax'))} [JAX](jax.md) has the rest.")


def wrapped(items: Iterable[str]) -> str:
    return textwrap.fill(", ".join(items) + ",", 120, initial_indent=" " * 4, subsequent_indent=" " * 4)


def package_stub() -> Iterator[str]:
    by_module = defaultdict(list, {"quantplan": ["functional"]})
    for name, one in public("quantplan").items():
        by_module[one.__module__].append(name)
    for module, exported in sorted(by_module.items()):
        yield f"from {module} import (\n{wrapped(exported)}\n)"
    yield f"\n__version__: str\n__all__ = [\n{wrapped(map(json.dumps, sorted(qp.__all__)))}\n]"


def names_stub() -> Iterator[str]:
    yield "from enum import Enum\nfrom typing import Literal, Self, TypeAlias\n"
    yield "from quantplan.core.vocabulary import Term"
    for name, alias in vars(names).items():
        if name.endswith("Like"):
            kind, *others, literal = get_args(alias)
            yield f'\nclass {kind.__name__}(Term):\n    """{described(source_of(kind))}"""'
            yield from (f'    {member.name} = "{member}"' for member in kind)
            yield "    def __new__(cls, value: str | Enum) -> Self: ..."
            for one in source_of(kind).members.values():
                if "property" in one.labels:
                    yield f"    @property\n    def {one.name}(self) -> {one.annotation}: ..."
            types = " | ".join(one.__name__ for one in (kind, *others))
            values = wrapped(map(json.dumps, get_args(literal)))
            yield f"\n{name}: TypeAlias = {types} | Literal[\n{values}\n]"


def files() -> dict[str, str]:
    """The text of each, by its path."""
    header = f"# {NOTICE}\n# fmt: off\n"
    return {
        "docs/api.md": "\n\n".join(filter(None, reference())) + "\n",
        "quantplan/__init__.pyi": "\n".join([header, *package_stub(), ""]),
        "quantplan/core/names.pyi": "\n".join([header, *names_stub(), ""]),
    }


if __name__ == "__main__":
    for path, text in files().items():
        (ROOT / path).write_text(text, encoding="utf-8")
