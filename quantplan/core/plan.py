"""`Plan`, the base of every op, and `select`, which makes one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import product
from math import prod
from types import MappingProxyType
from typing import Any, Generic, NoReturn, Self, TypeVar

from quantplan.core import saved
from quantplan.core.binding import Binder, word_names
from quantplan.core.op import OPS, Op, op_of
from quantplan.core.operands import Operand
from quantplan.core.schema import Model
from quantplan.core.selection import (
    Cost,
    Outcome,
    Program,
    SelectContext,
    choose,
    named,
    outcomes,
    sm_number,
    verdicts,
    workspace_size,
)
from quantplan.core.sku import KernelSku, PlanPreference, PrecisionGuarantee, loosest
from quantplan.interop.arrays import shape_of
from quantplan.interop.devices import Device, device_name, open_device
from quantplan.runtime import cpu, cuda
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError, WorkspaceTooSmallError
from quantplan.runtime.forking import lazy
from quantplan.runtime.launch import Execute, launches_in

D = TypeVar("D", bound=Model)
A = TypeVar("A")
P = TypeVar("P", bound="Plan[Any, Any]", covariant=True)

_NO_PREFERENCE = PlanPreference()
_SM_COUNTS = range(2, 194, 2)
_MOST_ROW_COUNTS = 512  # whose launches a `variable_m` plan keeps ready


class Plan(Generic[D, A]):
    """A kernel chosen and loaded for one problem on one device. Immutable, safe to share between threads, picklable."""

    descriptor: D
    """The problem."""
    preference: PlanPreference
    """The limits that `select` obeyed."""
    device: str
    """Such as `"cpu"`, `"cuda:0"` or `"sm_90"`."""
    sku: KernelSku
    """The kernel that was chosen. With `variable_m`, the one for the most rows."""
    operands: Mapping[str, Operand]
    """What each argument must be, by name: enough to allocate from."""
    workspace_size: int
    """The bytes of `u8` scratch memory that `run` needs, at any address and in any state."""

    _op: Op
    _program: Program
    _context: SelectContext
    _execute: Execute
    _fixed: Callable[[int], Self]
    _ranges: tuple[Self, ...] = ()  # with `variable_m`, plans for enough values of `m` to have loaded every kernel

    @classmethod
    def select(cls, desc: D, preference: PlanPreference | None = None, *, device: Any) -> Self:
        """Like `quantplan.select`, for this plan's own descriptor only."""
        if op_of(desc).plan is not cls:
            raise InvalidProblemError(f"desc: expected a descriptor for {cls.__name__}, got {type(desc).__name__}")
        plan: Self = select(desc, preference, device=device)  # type: ignore[arg-type]
        return plan

    def __init__(self, desc: D, preference: PlanPreference | None, device: str, variant: str | None = None) -> None:
        """`variant` names the candidate, if that has been chosen already."""
        context = SelectContext(open_device(device), preference or _NO_PREFERENCE)
        op, state = op_of(desc), self.__dict__
        operands, table, problem = op.operands(desc), op.candidates(desc), op.make_problem(desc, context)
        program = named(table, variant, context).build(problem) if variant else choose(table, problem, context)
        state |= {
            "descriptor": desc,
            "preference": context.preference,
            "device": device,
            "sku": program.sku,
            "operands": MappingProxyType(operands),
            "workspace_size": workspace_size(program),
            "_op": op,
            "_context": context,
            "_program": program,
        }
        words, gpu = word_names(operands), context.device.gpu
        if (row_counts := op.row_counts(desc)) is not None:
            state["_ranges"] = ranges = tuple(_with_rows(desc, preference, device, (), m) for m in row_counts)
            state["_fixed"] = lru_cache(_MOST_ROW_COUNTS)(partial(_with_rows, desc, preference, device, ranges))
            state["workspace_size"] = max(plan.workspace_size for plan in self._ranges)
        elif gpu is not None:
            state["_execute"] = cuda.prepare(program.launches, words, gpu, sm_number(program.sku.arch))
        elif device == "cpu":
            state["_execute"] = cpu.prepare(program.launches, words, self.cost.bytes_moved + self.cost.operations)

    @property
    def precision_guarantee(self) -> PrecisionGuarantee:
        """The tested claims about its results, whichever of its kernels gives them."""
        return loosest([sku.precision_guarantee for sku in self.skus])

    @property
    def skus(self) -> tuple[KernelSku, ...]:
        """Every kernel that it may run, from the fewest rows to the most."""
        return tuple(dict.fromkeys(plan.sku for plan in self._ranges if plan._program.launches)) or (self.sku,)

    @property
    def cost(self) -> Cost:
        """Bytes and operations, for a roofline."""
        stored = sum(operand.nbytes for operand in self.operands.values() if not operand.optional)
        return Cost(stored + self._program.bytes_read_again, self._program.operations)

    def can_implement(self, args: A) -> None:
        """Return if `run` would accept `args`, and raise what it would raise if not."""
        (self._for_rows_of(args) if self._ranges else self)._binder.bind(args, None)

    def run(self, args: A, *, stream: Any = None, workspace: Any = None) -> None:
        """Check `args`, then launch. Given its workspace, it never compiles or waits, so a graph can capture it.

        `stream` defaults to the current stream of the first torch or CuPy operand, or else to the default stream.
        """
        if self._ranges:
            if workspace is None and self.workspace_size:
                raise WorkspaceTooSmallError("workspace", self.workspace_size, 0)
            return self._for_rows_of(args).run(args, stream=stream, workspace=workspace)
        binder = self._binder
        bound = stream is None and type(args) is self._op.args and binder.latest(args, workspace)
        words, handle, owners = bound or binder.bind(args, stream, workspace)
        self._execute(words, handle, owners)

    def explain(self) -> str:
        """The kernel that was chosen, why each other candidate was not, and for a GEMM their estimated times."""
        lines = (f"  {one.variant} ({one.method}): {one.text(self.sku.variant)}" for one in self._outcomes())
        return "\n".join([f"{self.sku.id} on {self.device}", *lines])

    def _for_rows_of(self, args: Any) -> Self:
        """Whatever else is wrong with `args` is left to the plan that this returns."""
        name, operand = next(iter(self.operands.items()))
        shape, most = shape_of(getattr(args, name, None)), operand.shape[0]
        if (rows := prod(shape[:-1]) // prod(operand.shape[1:-1]) if shape else most) > most:
            raise InvalidProblemError(f"{name}: expected at most {most} rows, got {rows}")
        return self._fixed(rows)

    def _outcomes(self) -> Iterator[Outcome]:
        return outcomes(
            self._op.candidates(self.descriptor), self._op.make_problem(self.descriptor, self._context), self._context
        )

    def _compile_for_the_cache(self) -> None:
        """What `select` would compile on any card of this plan's architecture."""
        op, (device, preference) = self._op, self._context
        kernels, descs = set(), [plan.descriptor for plan in self._ranges] or [self.descriptor]
        for desc, sm_count in product(descs, _SM_COUNTS):
            context = SelectContext(device._replace(sm_count=sm_count), preference)
            program = choose(op.candidates(desc), op.make_problem(desc, context), context)
            kernels |= {(one.recipe, one.layout, sm_number(program.sku.arch)) for one in launches_in(program.launches)}
        for kernel in kernels:
            cuda.cubin(*kernel, device.sm)

    @lazy
    def _binder(self) -> Binder:
        gpu = self._context.device.gpu
        if gpu is None and self.device != "cpu":
            raise UnsupportedError(f'a plan for {self.device} can only be inspected: select for "cuda" to run one')
        return Binder(self._op.args, self._op.spare, self.operands, gpu, self.workspace_size)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"a plan is immutable: select another one rather than change its {name}")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        return _select, (self.descriptor, self.preference, self.device)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.sku.id} on {self.device}>"


class Descriptor(saved.Saved, Generic[P]):
    """A problem, in plain values. Its type parameter tells editors which plan `select` returns."""


def select(desc: Descriptor[P], preference: PlanPreference | None = None, *, device: Any) -> P:
    """Choose a kernel for `desc`, and compile or load it.

    `device` is `"cpu"`, `"cuda"` (the GPU that is current now), `"cuda:1"`, or an array's `.device`. An architecture
    such as `"sm_90"` gives a plan that can be inspected without a GPU, but not run.
    """
    op_of(desc)
    if not (preference is None or isinstance(preference, PlanPreference)):
        raise InvalidProblemError(f"preference: expected a PlanPreference or None, got {type(preference).__name__}")
    plan: P = _select(desc, preference, device_name(device))
    return plan


def read_descriptor(text: str | bytes) -> Descriptor[Any]:
    """The descriptor of whichever type some JSON names, as `model_dump_json` wrote it or as someone typed it."""
    desc: Descriptor[Any] = saved.read(text, OPS)
    return desc


def skus_for(desc: Model, preference: PlanPreference, device: Device) -> list[KernelSku]:
    """The SKU of each candidate that could serve. Nothing is compiled."""
    op, context = op_of(desc), SelectContext(device, preference)
    judged = verdicts(op.candidates(desc), op.make_problem(desc, context), context)
    return [outcome.sku for _, outcome in judged if not isinstance(outcome, str)]


def _with_rows(desc: Model, preference: PlanPreference | None, device: str, ranges: Sequence[Any], m: int) -> Any:
    """Take the candidate of the first of the `ranges` that has as many rows, or with none select one.

    With no rows nothing is launched, so no preference can be broken.
    """
    like = next((plan for plan in ranges if plan.descriptor.m >= m), None)
    if like and like.descriptor.m == m:
        return like
    fixed = desc.model_copy(update={"m": m, "variable_m": False})
    return op_of(desc).plan(fixed, preference if m else None, device, like and like.sku.variant)


@lru_cache(maxsize=1024)
def _select(desc: Model, preference: PlanPreference | None, device: str) -> Any:
    return op_of(desc).plan(desc, preference, device)
