"""Quantization kernels behind a plan API: describe a problem, `select` a plan, `run` it on your own memory.

Each op adds its descriptor, its Args and its plan to the names here. `make api` lists them all for editors.
"""

from quantplan import functional, ops
from quantplan.core import moved
from quantplan.core.catalogue import list_skus
from quantplan.core.names import GgufBlockFormat, UnaryKind
from quantplan.core.operands import Operand
from quantplan.core.plan import Plan, read_descriptor, select
from quantplan.core.selection import Cost
from quantplan.core.sku import KernelSku, PlanPreference, PrecisionGuarantee
from quantplan.core.vocabulary import ArchSku, BackendKind, MathPrecision, OpCategory, QuantizeKind
from quantplan.interop.elements import ElementKind
from quantplan.interop.tensor_ref import TensorRef
from quantplan.ops.gated import GatedActivationKind
from quantplan.runtime.errors import (
    BufferTooSmallError,
    DriverError,
    InvalidProblemError,
    MisalignedOperandError,
    QuantPlanError,
    UnsupportedError,
    WorkspaceTooSmallError,
)

globals().update(ops.load_families())
moved.let_pickles_open()

__version__ = "0.3.0"
__all__ = ["functional", *(name for name, value in globals().items() if callable(value) and name[0] != "_")]
