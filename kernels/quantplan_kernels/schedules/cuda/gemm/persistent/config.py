"""How the persistent GEMM divides its work and lays out shared memory. The host sizes its launch from this."""

from dataclasses import dataclass
from typing import NamedTuple

from quantplan_kernels.dsl.cuda.ring import BARRIER_BYTES, Ring
from quantplan_kernels.dsl.lanes import Lanes
from quantplan_kernels.formats.weights.format import WeightFormat
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS
from quantplan_kernels.schedules.cuda.gemm.mma_config import CHUNK, PIECE, SPAN, TABLE_PITCH

WARPGROUP = 128
PANEL, PANEL_PITCH = 64, 128  # terms of the sums in a swizzled row, and its bytes
FLAG_BYTES = 128  # for each CTA: eight for each of its warps
_SPARE_BYTES, _REGISTERS = 2048, 60 * 1024  # these leave room for a CTA of the kernel that stages activations


def swizzled(row: Lanes, piece: Lanes | int) -> Lanes:
    """Where a piece lies among rows of 128 bytes, as TMA and `wgmma` arrange them to keep banks apart."""
    return row * PANEL_PITCH + ((row ^ piece) & 7) * PIECE


class Rings(NamedTuple):
    activations: Ring
    weights: Ring
    partial_sums: Ring  # has no memory of its own: it only tells when they have been written


@dataclass(frozen=True)
class PersistentConfig:
    """A CTA has one warpgroup that loads, and `warpgroups` that each multiply 64 outputs by `block_m` tokens.

    A stage of weights is one chunk of `block_n` packed rows, and then their scales.
    """

    format: str
    hopper: bool
    shared_limit: int  # the bytes that a CTA may have
    block_m: int
    warpgroups: int
    cluster: int  # CTAs with neighbouring outputs, which share the loading of activations
    round_once: bool
    widened: bool  # for f32: a token is two columns of bf16, its rounding and the rest, and so is a weight two rows
    transposed: bool
    scales: int  # staged for each span
    skewed: bool  # a chunk of a row may start within a piece

    @property
    def weight_format(self) -> WeightFormat:
        return WEIGHT_FORMATS[self.format]

    @property
    def interleaved(self) -> bool:
        """As in `Span`. The activations are staged to match."""
        return self.weight_format.interleaves and not (self.widened or self.transposed)

    @property
    def tokens(self) -> int:
        return self.block_m // (1 + self.widened)

    @property
    def block_n(self) -> int:
        return 64 * self.warpgroups

    @property
    def block_k(self) -> int:
        """The terms in a step."""
        return self.block_n if self.transposed else CHUNK

    @property
    def consumers(self) -> int:
        return WARPGROUP * self.warpgroups

    @property
    def threads(self) -> int:
        return self.consumers + WARPGROUP

    @property
    def registers(self) -> int:
        """For each thread, at launch."""
        return _REGISTERS // self.threads & -8

    @property
    def traded_registers(self) -> tuple[int, int]:
        """The producer's and each consumer's."""
        return 48, (self.registers * self.threads - 48 * WARPGROUP) // self.consumers & -8

    @property
    def panels(self) -> int:
        """In a stage of activations."""
        return 1 if self.transposed or not self.hopper or self.block_m > 96 else 2 if self.block_m > 48 else 4

    @property
    def alignment(self) -> int:
        """Of a chunk's start."""
        return self.weight_format.alignment(SPAN) if self.skewed else PIECE

    @property
    def row_pieces(self) -> int:
        return -(-(self.weight_format.packed_bytes(CHUNK) + PIECE - self.alignment) // PIECE)

    @property
    def swizzles_weights(self) -> bool:
        return self.row_pieces * PIECE == PANEL_PITCH and not self.skewed

    @property
    def row_pitch(self) -> int:
        """Swizzling puts the next row in other banks, and so does an odd number of pieces."""
        return PANEL_PITCH if self.swizzles_weights else (self.row_pieces | 1) * PIECE

    @property
    def scales_start(self) -> int:
        return self.block_n * self.row_pitch

    @property
    def scale_pitch(self) -> int:
        return CHUNK // SPAN * self.scales * 4

    @property
    def scratch_bytes(self) -> int:
        """For the decoded weights, where they are transposed, or else for the format's table."""
        if self.transposed:
            return self.warpgroups * self.block_k * PANEL_PITCH
        return 0 if self.round_once else self.weight_format.table_entries * TABLE_PITCH

    @property
    def rings(self) -> Rings:
        """Weights come from further away, so they get what room is left."""
        room, of_activations = (
            self.shared_limit - _SPARE_BYTES - self.scratch_bytes - 512,
            self.panels * self.block_m * PANEL_PITCH,
        )
        of_weights = self.scales_start + self.block_n * self.scale_pitch
        deep = max(2, min(8, (room - (3 if self.panels == 4 else 4) * of_activations) // of_weights))
        shallow = min(8, (room - deep * of_weights) // of_activations)
        barriers = shallow * of_activations + self.scratch_bytes + deep * of_weights
        activations = Ring(0, of_activations, shallow, barriers, self.cluster)
        weights = Ring(activations.end + self.scratch_bytes, of_weights, deep, barriers + shallow * BARRIER_BYTES)
        return Rings(activations, weights, Ring(0, 0, 1, weights.barriers + deep * BARRIER_BYTES))

    @property
    def fits(self) -> bool:
        return self.rings.activations.stages >= 3

    @property
    def scratch_start(self) -> int:
        return self.rings.activations.end

    @property
    def shared_bytes(self) -> int:
        return self.rings.partial_sums.barriers + BARRIER_BYTES

    @property
    def gathered(self) -> int:
        """The other workers whose sums a thread has registers to load at once."""
        return min(4, max(1, 192 // self.block_m))

    @property
    def partial_bytes(self) -> int:
        """Of one CTA's sums."""
        return 4 * self.block_m * self.block_n
