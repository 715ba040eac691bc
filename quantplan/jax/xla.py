"""XLA's foreign function interface through ctypes, so that it takes no C compiler. See `xla/ffi/api/c_api.h`."""

import atexit
import ctypes
import time
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import jax
from llvmlite import binding

from quantplan.runtime.errors import DriverError
from quantplan_kernels.dsl.cpu.machine import target_machine

_VERSION = 0, 3  # of the header whose structures these are
_METADATA = 1  # the extension by which XLA asks about a handler
_COMMAND_BUFFER_COMPATIBLE = 1  # a CUDA graph may capture it
_CANCELLED, _INTERNAL = 1, 13


def _structure(name: str, /, **fields: Any) -> Any:
    """One that starts with its size and a list of extensions, as most do."""
    members = [("struct_size", c_size_t), ("extension_start", c_void_p), *fields.items()]
    return type(name, (ctypes.Structure,), {"_fields_": members})


class _ByteSpan(ctypes.Structure):
    _fields_ = ("ptr", c_void_p), ("len", c_size_t)


_Version = _structure("Version", major=c_int, minor=c_int)


class _Metadata(ctypes.Structure):
    _fields_ = ("struct_size", c_size_t), ("api_version", _Version), ("traits", c_uint32)


class _Extension(ctypes.Structure):
    _fields_ = ("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata))


_Function = CFUNCTYPE(c_void_p, c_void_p)  # takes a structure, and returns an error or null
_Api = _structure(
    "Api",
    api_version=_Version,
    internal_api=c_void_p,
    error_create=_Function,
    error_get_message=_Function,
    error_destroy=_Function,
    handler_register=_Function,
    stream_get=_Function,
    unused=_Function * 12,
    device_ordinal_get=_Function,
)
_Buffer = _structure("Buffer", dtype=c_int, data=c_void_p)
_Buffers = _structure("Buffers", size=c_int64, types=c_void_p, buffers=POINTER(POINTER(_Buffer)))
_Attributes = _structure("Attributes", size=c_int64, types=c_void_p, names=c_void_p, values=POINTER(POINTER(_ByteSpan)))
_Frame = _structure(
    "Frame", api=POINTER(_Api), ctx=c_void_p, stage=c_int, args=_Buffers, rets=_Buffers, attrs=_Attributes
)
_NewError = _structure("NewError", message=c_char_p, code=c_int)
_ErrorMessage = _structure("ErrorMessage", error=c_void_p, message=c_char_p)
_OldError = _structure("OldError", error=c_void_p)
_Stream = _structure("Stream", ctx=c_void_p, answer=c_void_p)
_Ordinal = _structure("Ordinal", ctx=c_void_p, answer=c_int)


def _filled(kind: Any, *fields: Any) -> Any:
    return kind(ctypes.sizeof(kind), None, *fields)


class CallFrame(_Frame):  # type: ignore[misc, valid-type]
    """One call, whose only attribute is a string."""

    def text(self) -> bytes:
        span = self.attrs.values[0][0]
        return ctypes.string_at(span.ptr, span.len)

    def addresses(self) -> list[int]:
        """Of the arguments, and then of the results."""
        return [buffer[0].data or 0 for group in (self.args, self.rets) for buffer in group.buffers[: group.size]]

    def stream(self) -> int:
        return self._ask(self.api[0].stream_get, _Stream)

    def device_ordinal(self) -> int:
        return self._ask(self.api[0].device_ordinal_get, _Ordinal)

    def _ask(self, function: Any, kind: Any) -> int:
        question = _filled(kind, self.ctx)
        if error := function(ctypes.byref(question)):
            self.api[0].error_get_message(ctypes.byref(reason := _filled(_ErrorMessage, error)))
            message = reason.message.decode()
            self.api[0].error_destroy(ctypes.byref(_filled(_OldError, error)))
            raise DriverError(f"XLA gave no {kind.__name__.lower()}: {message}")
        return question.answer or 0

    def answer_inquiry(self) -> bool:
        """Say what XLA wants to know of the handler, if that is why it calls."""
        if not self.extension_start or (extension := _Extension.from_address(self.extension_start)).type != _METADATA:
            return False
        theirs, metadata = self.api[0].api_version, extension.metadata[0]
        metadata.api_version = _filled(_Version, *min(_VERSION, (theirs.major, theirs.minor)))
        metadata.traits = _COMMAND_BUFFER_COMPATIBLE
        return True


# A ctypes callback returns garbage if Ctrl-C lands before its `try`, and aborts the process once Python is shutting
# down. So XLA calls this, which fails the call unless the callback has run to its end.
_GUARD = """
define ptr @guard(ptr %frame) {{
  %outcome = alloca ptr
  store ptr %frame, ptr %outcome
  %before = atomicrmw add ptr inttoptr (i64 {running} to ptr), i64 1 seq_cst
  %closed = load atomic i64, ptr inttoptr (i64 {closed} to ptr) seq_cst, align 8
  %open = icmp eq i64 %closed, 0
  br i1 %open, label %python, label %after
python:
  call void inttoptr (i64 {callback} to ptr)(ptr %frame, ptr %outcome)
  br label %after
after:
  %left = atomicrmw sub ptr inttoptr (i64 {running} to ptr), i64 1 seq_cst
  %error = load ptr, ptr %outcome
  %unfinished = icmp eq ptr %error, %frame
  br i1 %unfinished, label %cancel, label %finish
finish:
  ret ptr %error
cancel:
  %to_api = getelementptr i8, ptr %frame, i64 {api}
  %api = load ptr, ptr %to_api
  %to_create = getelementptr i8, ptr %api, i64 {error_create}
  %create = load ptr, ptr %to_create
  %cancelled = call ptr %create(ptr inttoptr (i64 {interrupted} to ptr))
  ret ptr %cancelled
}}
"""
_INTERRUPTED = _filled(_NewError, b"quantplan: interrupted", _CANCELLED)
_running, _closed = c_int64(), c_int64()
_Callback = CFUNCTYPE(None, POINTER(CallFrame), POINTER(c_void_p))


def register(target: str, platform: str, run: Callable[[CallFrame], None]) -> None:
    """Have XLA call `run`. What that raises becomes the error of the computation."""

    def handle(pointer: Any, outcome: Any) -> None:
        frame, error = pointer[0], None
        try:
            if not frame.answer_inquiry():
                run(frame)
        except KeyboardInterrupt:
            return
        except Exception as failure:
            message = f"{type(failure).__name__}: {failure}".encode(errors="replace")
            error = frame.api[0].error_create(ctypes.byref(_filled(_NewError, message, _INTERNAL)))
        outcome[0] = error

    callback = _Callback(handle)
    source = _GUARD.format(
        callback=ctypes.cast(callback, c_void_p).value,
        running=ctypes.addressof(_running),
        closed=ctypes.addressof(_closed),
        interrupted=ctypes.addressof(_INTERRUPTED),
        api=_Frame.api.offset,
        error_create=_Api.error_create.offset,
    )
    machine = target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(source), machine, use_lmm=True)
    engine.finalize_object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine, callback, _running, _closed, _INTERRUPTED)))  # outlive Python
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(c_void_p(engine.get_function_address("guard"))), platform)


@atexit.register
def _close() -> None:
    """XLA's threads may still be working through a computation whose result no one waited for."""
    _closed.value = 1
    while _running.value:
        time.sleep(0.001)
