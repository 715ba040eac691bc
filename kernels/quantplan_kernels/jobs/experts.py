"""A GEMM's `expert_ids`. Each tile of tokens meets one expert, so a kernel sees it as a tile of a dense GEMM.

A *slot* is an entry of `expert_ids`, and so a row of the output. Either each slot is a tile of its own, and its token
has the slot's number; or the slots are *grouped* by expert into a table, whose places are the tokens' numbers.
"""

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda.ptx import ptx
from quantplan_kernels.dsl.lanes import Arguments, Lanes, i32, i64, u32
from quantplan_kernels.dsl.primitives import at_most, where
from quantplan_kernels.math.division import divide

MOST_EXPERTS = 4096
TILE_BYTES = 8  # in the table: its expert, and where that expert's tokens end. The number of tiles comes before them

_STRIDE = "_stride"  # ends the name of the argument that has the bytes from one expert's operand to the next's
_NOT_FOR_NONE = "k", "terms", "steps", "bias", "activation_scale", "activation_zero_point", "weight_scale"


def is_routed(p: Arguments) -> bool:
    return hasattr(p, "fan_out")


def is_grouped(p: Arguments) -> bool:
    return hasattr(p, "slots_start")


def tile_address(p: Arguments, tile: Lanes | int) -> Lanes:
    address: Lanes = p.workspace + (tile + 1) * TILE_BYTES
    return address


def slot_address(p: Arguments, token: Lanes) -> Lanes:
    address: Lanes = p.workspace + p.slots_start + token * 4
    return address


def tile_count(p: Arguments) -> Lanes:
    return _fresh(tile_address(p, -1))


def output_row(p: Arguments, token: Lanes) -> Lanes:
    """A token past its expert's last stands for the last."""
    return memory.gather(slot_address(p, at_most(token, p.m - 1)), i32).to(i64) if is_grouped(p) else token


def activation_row(p: Arguments, token: Lanes) -> Lanes:
    return divide(output_row(p, token).to(u32), p.fan_out)[0].to(i64) if is_routed(p) else token


def of_tile(p: Arguments, tile: Lanes) -> Arguments:
    """The arguments of the dense GEMM that a tile belongs to. Where an id is out of range, that has no terms."""
    if is_grouped(p):
        expert, end = _fresh(tile_address(p, tile.to(i64))).view(i32).to(i64)
        return _of_expert(p, expert)._replace(m=end)
    if not is_routed(p):
        return p
    expert = memory.load(p.expert_ids + 4 * tile, u32).to(i64)
    exists = expert < p.experts
    p = _of_expert(p, where(exists, expert, 0))._replace(m=tile + 1)
    return p._replace(**{name: where(exists, getattr(p, name), 0) for name in _NOT_FOR_NONE if hasattr(p, name)})


def first_token(p: Arguments, tile: Lanes, tokens: int) -> Lanes:
    """Of a tile that has room for so many."""
    return tile if is_routed(p) and not is_grouped(p) else tile * tokens


def _fresh(address: Lanes) -> Lanes:
    """From L2. A kernel that starts early could find an earlier table in L1."""
    return ptx("ld.relaxed.gpu.global.u64 $0, [$1];", i64, address, volatile=True)


def _of_expert(p: Arguments, expert: Lanes) -> Arguments:
    def moved(address: Lanes, stride: Lanes) -> Lanes:
        return where(address == 0, 0, address + expert * stride)

    names = (field.removesuffix(_STRIDE) for field in p._fields if field.endswith(_STRIDE))
    operands = {name: moved(getattr(p, name), getattr(p, name + _STRIDE)) for name in names}
    return p._replace(expert=expert, **operands)
