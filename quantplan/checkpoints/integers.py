"""Integer codes as checkpoints hold them: unsigned, and packed into words of 32 bits from the lowest bits up."""

from typing import Any

import torch
from torch import Tensor, nn

from quantplan.interop.elements import ElementKind
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch import AffineLinear


def codes_per_word(bits: int) -> int:
    if bits not in (4, 8):
        raise UnsupportedError(f"bits: expected 4 or 8, got {bits!r}")
    return 32 // bits


def count_groups(columns: int, group_size: int) -> int:
    """A size of -1 is a whole row."""
    if type(group_size) is not int or (group_size < 1 and group_size != -1):
        raise InvalidProblemError(f"group_size: expected a positive integer or -1, got {group_size!r}")
    return 1 if group_size == -1 else ceil_div(columns, group_size)


def as_bytes(tensor: Tensor) -> Tensor:
    """The bytes of each row."""
    return _viewed(tensor, torch.uint8)


def as_words(packed: Tensor) -> Tensor:
    """Rows of bytes as rows of words, the last filled with zeros."""
    return _viewed(nn.functional.pad(packed, (0, -packed.shape[-1] % 4)), torch.int32)


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """It is flattened first, since `view` minds the stride even of an axis of extent 1."""
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(dtype).view(*tensor.shape[:-1], tensor.shape[-1] * tensor.itemsize // dtype.itemsize)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """A byte for each code of the last axis. Codes of 3 bits run on from one word into the next."""
    packed = as_bytes(packed)
    if bits == 3:
        triples = torch.unflatten(nn.functional.pad(packed, (0, -packed.shape[-1] % 3)), -1, (-1, 3)).int()
        packed = triples[..., 0] | triples[..., 1] << 8 | triples[..., 2] << 16
    shifts = range(0, 24 if bits == 3 else 8, bits)
    return packed if bits == 8 else torch.stack([(packed >> at).byte() & 2**bits - 1 for at in shifts], -1).flatten(-2)


def pack(codes: Tensor, bits: int) -> Tensor:
    """The reverse of `unpack` for 4 or 8 bits, as bytes."""
    if bits == 8:
        return codes
    if codes.shape[-1] % 2:
        codes = nn.functional.pad(codes, (0, 1))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def flip_signs(packed: Tensor, bits: int) -> Tensor:
    """From bytes of codes that are offset by half their range to two's complement, or back."""
    return packed ^ (0x88 if bits == 4 else 0x80)


def affine_layer(
    packed: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    bias: Tensor | None,
    *,
    bits: int,
    group_size: int,
    groups: Tensor | None = None,
) -> AffineLinear:
    """From rows of unsigned codes, with `(rows, groups)` scales and zero points. `groups` has each column's group.

    Zero points that are absent, or all in the middle of the range, give signed codes with none.
    """
    columns = packed.shape[1] * 8 // bits
    fields: dict[str, Any] = {"group_size": group_size}
    if scale.shape[1] == 1:
        scale, zero_point, fields = scale[:, 0], None if zero_point is None else zero_point[:, 0], {"axis": 0}
    elif groups is not None and (order := _column_order(groups, columns, group_size)) is not None:
        packed, fields["column_order"] = pack(unpack(packed, bits).index_select(1, order), bits), order
    if zero_point is None or bool((zero_point == 1 << bits - 1).all()):
        signed = flip_signs(packed, bits).view(torch.int8 if bits == 8 else torch.uint8)
        return AffineLinear.from_codes(signed, scale, None, bias, quantized=ElementKind(f"s{bits}"), **fields)
    return AffineLinear.from_codes(packed, scale, zero_point, bias, quantized=ElementKind(f"u{bits}"), **fields)


def _column_order(groups: Tensor, columns: int, group_size: int) -> Tensor | None:
    """The order that brings each group's columns together, unless they are so already."""
    in_turn = torch.arange(columns, dtype=groups.dtype, device=groups.device) // group_size
    if torch.equal(groups, in_turn):
        return None
    gathered, order = groups.sort(stable=True)
    if not torch.equal(gathered, in_turn):
        raise InvalidProblemError(f"g_idx: expected {group_size} columns in each group but the last")
    return order.int()
