"""A packed weight's codes apart from its scales, so that they can be chosen again in any format."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, singledispatch
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import quantplan.torch as qt
from quantplan.core.names import GgufBlockFormat
from quantplan.torch.formats.affine import AffineFormat
from quantplan.torch.formats.gguf import GgufFormat
from quantplan.torch.formats.mx import MxFormat
from quantplan.torch.formats.nf4 import Nf4Format
from quantplan.torch.formats.scaled import ScaledFormat
from quantplan.torch.weights.format import Format
from quantplan.torch.weights.packed_weight import PackedWeight

_Write = Callable[[Tensor, Tensor], Tensor]  # from `(n, k)` codes and the old plane of codes, the bytes of the new one


class Codebook(NamedTuple):
    """Under its scales, each weight can be any `level * scale + offset`. A level's place in `levels` is its *rank*."""

    levels: Tensor  # in f32, ascending
    codes: Tensor  # of each level, in u8
    write: _Write

    def recoded(self, weight: PackedWeight, ranks: Tensor) -> PackedWeight:
        """Return a matrix with the same scales, whose weights have these `(n, k)` ranks."""
        if (order := weight.planes.get("column_order")) is not None:
            ranks = ranks.index_select(1, order)
        codes = self.codes.to(ranks.device).index_select(0, ranks.flatten().int())
        return self._with(weight, codes.view(ranks.shape))

    def scales_and_offsets(self, weight: PackedWeight) -> tuple[Tensor, Tensor]:
        """Return them for each weight of a matrix. The format's own decoder tells them, given two levels."""

        def decoded(rank: int) -> Tensor:
            codes = torch.full(weight.shape, int(self.codes[rank]), dtype=torch.uint8, device=weight.device)
            return self._with(weight, codes).dequantize(torch.float32)

        levels = self.levels.tolist()
        near, *_, far = sorted(range(len(levels)), key=lambda rank: abs(levels[rank]))
        offset = decoded(near)
        scale = decoded(far).sub_(offset).div_(levels[far] - levels[near])
        return scale, offset.sub_(scale, alpha=levels[near])

    def _with(self, weight: PackedWeight, codes: Tensor) -> PackedWeight:
        old = weight.planes["weight"].detach()
        return replace(
            weight, planes={**weight.planes, "weight": self.write(codes, old).view(old.dtype).view(old.shape)}
        )


@singledispatch
def codebook_of(format: Format) -> Codebook | None:
    """Return `None` if a weight has no code of its own, as in IQ1 to IQ3, where a code stands for several."""
    return None


def _of_values(values: Tensor, write: _Write) -> Codebook:
    """`values` has one for each code. Of two that are equal the first counts, and those that are not finite do not."""
    codes = {value: code for code, value in reversed([*enumerate(values.tolist())]) if abs(value) < torch.inf}
    levels, in_order = zip(*sorted(codes.items()), strict=True)
    return Codebook(
        values.new_tensor(levels, dtype=torch.float32), values.new_tensor(in_order, dtype=torch.uint8), write
    )


def _every_code(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.uint8, device="cpu")


def _of_bytes(quantized: str) -> Codebook:
    types = {"u8": torch.uint8, "s8": torch.int8, "fp8e4m3": torch.float8_e4m3fn, "fp8e5m2": torch.float8_e5m2}
    return _of_values(_every_code(256).view(types[quantized]).float(), lambda codes, _: codes)


def _low_nibble_first(codes: Tensor, _: Tensor) -> Tensor:
    codes = pad(codes, (0, codes.shape[1] % 2))
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _high_nibble_first(codes: Tensor, _: Tensor) -> Tensor:
    """NF4's rows run on into each other, and an odd count ends with code 7."""
    codes = pad(codes.flatten(), (0, codes.numel() % 2), value=7)
    return codes[0::2] << 4 | codes[1::2]


@codebook_of.register
def _(format: AffineFormat | ScaledFormat) -> Codebook:
    if format.quantized in ("u4", "s4"):
        sign = 8 * (format.quantized == "s4")
        return _of_values((_every_code(16) ^ sign).float() - sign, _low_nibble_first)
    return _of_bytes(format.quantized)


@codebook_of.register
def _(format: Nf4Format) -> Codebook:
    twice, absmax = _every_code(16) * 17, torch.ones(1, dtype=torch.float32, device="cpu")
    return _of_values(qt.nf4_dequantize(twice, absmax, shape=(32,), **format.settings())[::2], _high_nibble_first)


@codebook_of.register
def _(format: MxFormat) -> Codebook:
    if format.format == "mxfp8":
        return _of_bytes("fp8e4m3")
    twice, one = _every_code(16) * 17, _every_code(128)[127:]
    return _of_values(qt.mx_dequantize(twice, one, shape=(32,), format="mxfp4")[::2], _low_nibble_first)


@codebook_of.register
def _(format: GgufFormat) -> Codebook | None:
    with torch.device("cpu"):
        return _of_blocks(GgufBlockFormat(format.format))


_SAMPLE_WEIGHTS = 2**14  # enough for an encoder to use each of 256 codes
_PROBED_BLOCKS = 8


@cache
def _of_blocks(format: GgufBlockFormat) -> Codebook | None:
    """Learn a block's layout from its decoder: a bit is part of a weight's code if flipping it changes no other weight.

    The codes are those that the encoder uses, since llama.cpp cannot multiply by some others, such as Q8_0's -128.
    """
    decode, bits = partial(qt.gguf_dequantize, format=format), torch.arange(8 * format.block_bytes)
    sample = torch.rand(_SAMPLE_WEIGHTS, generator=torch.Generator().manual_seed(0), dtype=torch.float32) * 2 - 1
    blocks = qt.gguf_quantize(sample.view(-1, format.block_size), format=format)
    flips = torch.zeros(len(bits), 1, format.block_bytes, dtype=torch.uint8)
    flips[bits, 0, bits // 8] = (1 << bits % 8).byte()
    changed = (decode(blocks[:_PROBED_BLOCKS] ^ flips) != decode(blocks[:_PROBED_BLOCKS])).any(1)
    owned = (changed & (changed.sum(1, keepdim=True) == 1)).T
    has_checksum = not changed.view(format.block_bytes, -1).any(1).all()  # which new codes would leave out of date
    if has_checksum or len(owned.sum(1).unique()) > 1 or 2 * owned.sum() < len(bits):
        return None

    places = owned.nonzero()[:, 1].view(format.block_size, -1)  # of each weight's bits, in the order of the block
    write, width = partial(_write_bits, places), places.shape[1]
    every = _every_code(1 << width)[:, None].expand(-1, format.block_size)
    values = decode(write(every, blocks[:1].expand(len(every), -1)))[:, 0]
    used = ((blocks[:, places // 8] >> places % 8 & 1) << torch.arange(width)).sum(-1)
    return _of_values(values.where(torch.isin(every[:, 0].long(), used), torch.nan), write)


def _write_bits(places: Tensor, codes: Tensor, blocks: Tensor) -> Tensor:
    """Return `blocks` with bit `b` of each block's code number `j` at `places[j, b]`."""
    size = len(places)
    codes = codes.reshape(-1, size)
    blocks = blocks.reshape(len(codes), -1).clone()
    for target in range(8):
        weight, source = (places % 8 == target).nonzero().T
        byte, weight, source = (one.to(codes.device) for one in (places[weight, source] // 8, weight, source.byte()))
        blocks[:, byte] = blocks[:, byte] & 255 - (1 << target) | (codes[:, weight] >> source & 1) << target
    return blocks
