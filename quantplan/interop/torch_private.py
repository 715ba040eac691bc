"""The private parts of torch that we use.

The helpers that the constants name are optional. Each saves host time or tells what torch is doing, and without it
calls take a slower way to the same results. Without `DUAL_LEVEL` or `TANGENTS_ENABLED` one check is lost: the refusal
of a forward-mode derivative through a bare `torch.ops.quantplan` call.

Whatever else is reached here, such as a module's tables of tensors and hooks, has no public substitute and is required.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from operator import attrgetter
from typing import Any

GUARDS = "_C._dynamo.guards.TensorGuards"
MODES = "_C._len_torch_dispatch_stack"
EMPTY = "_C._dynamo.guards._empty_strided_cuda"
STREAM = "_C._cuda_getCurrentRawStream"
TRANSFORMS = "_C._functorch.get_interpreter_stack"
TRANSFORMING = "_C._are_functorch_transforms_active"
TRACING = "_C._is_tracing"
AUTOCASTING = "_C._is_any_autocast_enabled"
DUAL_LEVEL = "autograd.forward_ad._current_level"
TANGENTS_ENABLED = "_C._is_fwd_grad_enabled"
SUBCLASS_LIKE = "_C._dispatch_isTensorSubclassLike"


def _helper(path: str) -> Any:
    try:
        return attrgetter(path)(sys.modules["torch"])
    except AttributeError:
        return None


_known_helper = cache(_helper)  # for those that every call asks


def same_forms(*tensors: Any) -> Callable[..., bool] | None:
    """A test that as many other tensors have these ones' types, shapes, dtypes, devices and strides."""
    try:
        return _helper(GUARDS)(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]
    except (AttributeError, TypeError):  # it is gone, or has changed
        return None


def mode_counter() -> Callable[[], int] | None:
    """How many dispatch modes, such as `make_fx`'s, are on. `same_forms` overlooks some."""
    return _helper(MODES)  # type: ignore[no-any-return]


def stream_getter() -> Callable[[int], int]:
    """From a GPU's index to the handle of its current stream."""
    return _helper(STREAM) or (lambda index: sys.modules["torch"].cuda.current_stream(index).cuda_stream)


def allocator(shape: tuple[int, ...], dtype: Any, device: str) -> Callable[[], Any]:
    torch, empty = sys.modules["torch"], _helper(EMPTY)
    anywhere = partial(torch.empty, shape, dtype=dtype, device=(place := torch.device(device)))
    if device == "cpu" or not empty:
        return anywhere
    # What torch's compiler allocates with takes half the time, but only serves the current GPU.
    here = partial(empty, shape, torch.empty(shape, device="meta").stride(), dtype)
    if torch.cuda.device_count() == 1:
        return here
    return lambda: here() if torch.cuda.current_device() == place.index else anywhere()


def _dual_level() -> int | None:
    return _helper(DUAL_LEVEL)  # type: ignore[no-any-return]


def run_while_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_compiling
def is_transforming() -> bool:
    """Whether `torch.func` may be taking a derivative, or forward-mode autograd may."""
    stack = _known_helper(TRANSFORMS)
    return not stack or _dual_level() != -1 or any(level.key().name == "Grad" for level in stack() or ())


def watch_test() -> Callable[..., bool]:
    """A test that a mode, a tracer, a transform or the type of some tensors may need to see each op as it is called."""
    torch = sys.modules["torch"]
    overridden, forward_ad = torch.overrides.has_torch_function, torch.autograd.forward_ad
    modes, tracing, transforms = helpers = [*map(_helper, (MODES, TRACING, TRANSFORMING))]
    if not all(helpers) or _dual_level() is None:
        return lambda *tensors: True
    return lambda *tensors: (
        overridden(tensors) or modes() or tracing() or transforms() or forward_ad._current_level >= 0
    )


def autocast_test() -> Callable[[], bool]:
    """A test that autocast may be on, for any device."""
    return _helper(AUTOCASTING) or (lambda: True)


def bare_apply(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, less what it does in Python for `torch.func`."""
    return getattr(super(sys.modules["torch"].autograd.Function, function), "apply", function.apply)  # type: ignore[no-any-return]


def own_tensors(module: Any) -> dict[str, Any]:
    """A module's buffers and parameters, in the time that `getattr` takes to find one of them."""
    return {**module._buffers, **module._parameters}


def follows_tangents() -> bool:
    """Whether forward-mode autograd is known to expect a tangent of each op."""
    enabled = _known_helper(TANGENTS_ENABLED)
    return bool(_dual_level() not in (-1, None) and enabled and enabled())


def has_values(tensor: Any) -> bool:
    """Whether a tensor can be read, with nothing that traces or transforms to take that amiss."""
    torch, unusual = sys.modules["torch"], _known_helper(SUBCLASS_LIKE)
    return not (
        tensor.is_meta or torch.jit.is_tracing() or (unusual(tensor) if unusual else type(tensor) is not torch.Tensor)
    )


def stop_broadcasting(ddp: Any, names: Iterable[str]) -> None:
    """Have a `DistributedDataParallel` leave those buffers alone from now on."""
    ddp.parameters_to_ignore = {*ddp.parameters_to_ignore, *names}
    ddp._assign_modules_buffers()  # by which it tells whether there are any to broadcast


def is_sharded(module: Any) -> bool:
    """Whether FSDP manages a module, whose calls then see only a passing copy of its parameters."""
    return bool(getattr(module, "_is_fsdp_managed_module", False))


@contextmanager
def hiding_tensors(places: Iterable[tuple[Any, str]]) -> Iterator[None]:
    """Within the block, each module has `None` as its parameter or buffer of that name."""
    tables = [(one._buffers if name in one._buffers else one._parameters, name) for one, name in places]
    hidden = [(table, name, table[name]) for table, name in tables]
    try:
        for table, name in tables:
            table[name] = None
        yield
    finally:
        for table, name, tensor in hidden:
            table[name] = tensor


def forward_pre_hooks(module: Any) -> list[Any]:
    return [*module._forward_pre_hooks.values()]


def share_hooks(source: Any, target: Any, wanted: Callable[[Any], bool]) -> None:
    """Give a module another's forward and backward hooks. If it takes a whole table, handles still work."""
    for name, hooks in vars(source).items():
        if name.startswith(("_forward_", "_backward_")) and "hooks" in name and hooks:
            kept = {key: hook for key, hook in hooks.items() if wanted(hook)}
            if len(kept) == len(hooks) and not vars(target)[name]:
                vars(target)[name] = hooks
            else:
                vars(target)[name].update(kept)
    if vars(source).get("_backward_hooks"):
        target._is_full_backward_hook = source._is_full_backward_hook


def without_memory(kind: Any, like: Any, device: Any) -> Any:
    """Make a tensor of a subclass that has the form of `like`, and whose ops all go to its `__torch_dispatch__`."""
    return kind._make_wrapper_subclass(kind, like.shape, like.stride(), dtype=like.dtype, device=device)


def no_torch_function() -> Any:
    return sys.modules["torch"]._C._disabled_torch_function_impl


def map_tensors(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return sys.modules["torch"].utils._pytree.tree_map_only(kind, function, tree)


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the tensors that a call of an aten op writes to."""
    given = dict(zip((one.name for one in op._schema.arguments), args, strict=False), **kwargs)
    written = [given.get(one.name) for one in op._schema.arguments if one.alias_info and one.alias_info.is_write]
    return sys.modules["torch"].utils._pytree.tree_leaves(written)  # type: ignore[no-any-return]
