"""How an M tile finds its expert. Each tile meets one, so a kernel sees it as a tile of a dense GEMM.

A *slot* is an entry of `expert_ids`, and so a row of the output. Once they are sorted by expert, a slot's *place* is
its index among them. A *token* counts the same way, but with each expert's slots padded to whole tiles.
"""

from collections.abc import Sequence

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda import shared
from quantplan_kernels.dsl.cuda.ptx import ptx
from quantplan_kernels.dsl.lanes import Arguments, Lanes, i32, i64, join, u16, u32
from quantplan_kernels.dsl.primitives import at_most, where
from quantplan_kernels.math.division import divide

MOST_EXPERTS = 4096
MOST_SLOTS_IN_SHARED = 2048
TILE_BYTES = 8  # in the sorted table: a tile's expert, and the end of that expert's tokens

_ZEROED_FOR_INVALID_EXPERT = "k gemm_k k_tiles bias activation_scale activation_zero_point weight_scale"


def slots_start(tiles: int) -> int:
    """Return where the slots lie in a sorted table that has room for so many tiles."""
    return (tiles + 1) * TILE_BYTES


class Routing:
    """With one weight, a token is a row of the activation and of the output."""

    def tile_arguments(self, p: Arguments, m_tile: Lanes) -> Arguments:
        """Return the arguments of the dense GEMM that a tile belongs to."""
        return p

    def first_token(self, m_tile: Lanes, block_m: Lanes | int) -> Lanes:
        return m_tile * block_m

    def output_row(self, p: Arguments, token: Lanes) -> Lanes:
        return token

    def activation_row(self, p: Arguments, token: Lanes) -> Lanes:
        return token


class _Routed(Routing):
    def activation_row(self, p: Arguments, token: Lanes) -> Lanes:
        return divide(self.output_row(p, token).to(u32), p.slots_per_row)[0].to(i64)

    def _for_expert(self, p: Arguments, expert: Lanes) -> Arguments:
        """`expert_strides` has the bytes from one expert to the next, for each operand that is stacked."""
        strides = p.expert_strides._asdict().items()
        moved = {name: where(getattr(p, name) == 0, 0, getattr(p, name) + expert * stride) for name, stride in strides}
        return p._replace(expert=expert, **moved)


class BySlot(_Routed):
    """Each slot is a tile of one token, so nothing is sorted. Where an id is out of range, the GEMM has a K of 0."""

    def tile_arguments(self, p: Arguments, m_tile: Lanes) -> Arguments:
        expert = memory.load(p.expert_ids + 4 * m_tile, u32).to(i64)
        exists = expert < p.experts
        p = self._for_expert(p, where(exists, expert, 0))._replace(m=m_tile + 1)
        zeroed = (name for name in _ZEROED_FOR_INVALID_EXPERT.split() if name in p._fields)
        return p._replace(**{name: where(exists, getattr(p, name), 0) for name in zeroed})

    def first_token(self, m_tile: Lanes, block_m: Lanes | int) -> Lanes:
        return m_tile


class Sorted(_Routed):
    """A launch ahead has sorted the slots by expert, into a table at the start of the workspace.

    The table has the number of tiles, an entry for each tile, and from `slots_start` on the slot of each token.
    """

    def tile_arguments(self, p: Arguments, m_tile: Lanes) -> Arguments:
        expert, end = _load_from_l2(self.tile_address(p, m_tile.to(i64))).view(i32).to(i64)
        return self._for_expert(p, expert)._replace(m=end)

    def output_row(self, p: Arguments, token: Lanes) -> Lanes:
        return memory.gather(self.slot_address(p, at_most(token, p.m - 1)), i32).to(i64)

    def output_rows(self, p: Arguments, token: Lanes, offsets: Sequence[int]) -> Lanes:
        """Return those of the tokens so far after an even one of a tile. Past the tile's last, they mean nothing."""
        together = 2 if offsets[1:2] == [offsets[0] + 1] else 1
        return join([memory.load(self.slot_address(p, token) + 4 * at, u32, together) for at in offsets[::together]])

    def m_tiles(self, p: Arguments) -> Lanes:
        return _load_from_l2(self.tile_address(p, -1))

    def tile_address(self, p: Arguments, m_tile: Lanes | int) -> Lanes:
        address: Lanes = p.workspace + (m_tile + 1) * TILE_BYTES
        return address

    def slot_address(self, p: Arguments, token: Lanes) -> Lanes:
        address: Lanes = p.workspace + p.slots_start + token * 4
        return address


class SortedInShared(Sorted):
    """Each CTA has sorted all the slots for itself, into such a table at `table_start` in shared memory.

    Its slots are u16, one for each place. An entry is three u16: the expert, the end of its tokens, and the padding
    that precedes them.
    """

    def tile_arguments(self, p: Arguments, m_tile: Lanes) -> Arguments:
        expert, end, padding, _ = shared.load(self.tile_address(p, m_tile), u32, 2).view(u16).to(i64)
        return self._for_expert(p, expert)._replace(m=end, slots_start=p.slots_start - 2 * padding)

    def output_row(self, p: Arguments, token: Lanes) -> Lanes:
        return join([shared.load(place, u16) for place in self.slot_address(p, at_most(token, p.m - 1))]).to(i64)

    def output_rows(self, p: Arguments, token: Lanes, offsets: Sequence[int]) -> Lanes:
        return join([shared.load(self.slot_address(p, token) + 2 * at, u16) for at in offsets]).to(u32)

    def m_tiles(self, p: Arguments) -> Lanes:
        return shared.load(self.tile_address(p, -1), u32).to(i64)

    def tile_address(self, p: Arguments, m_tile: Lanes | int) -> Lanes:
        place: Lanes = p.table_start.to(i32) + (m_tile + 1) * TILE_BYTES
        return place

    def slot_address(self, p: Arguments, token: Lanes) -> Lanes:
        place: Lanes = (p.table_start + p.slots_start).to(i32) + token.to(i32) * 2
        return place


def _load_from_l2(address: Lanes) -> Lanes:
    """A kernel that starts early could find an earlier table in L1."""
    return ptx("ld.relaxed.gpu.global.u64 $0, [$1];", i64, address, volatile=True)


DENSE, BY_SLOT, SORTED, SORTED_IN_SHARED = Routing(), BySlot(), Sorted(), SortedInShared()
ROUTINGS = {None: DENSE, "by_slot": BY_SLOT, "sorted": SORTED, "sorted_in_shared": SORTED_IN_SHARED}
