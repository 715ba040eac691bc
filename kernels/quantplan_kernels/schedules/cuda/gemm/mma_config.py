"""How the `mma.sync` GEMM divides its work and lays out shared memory. The host sizes its launch from this."""

from typing import NamedTuple

from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS

SPAN = 64  # neighbouring weights of a row that one thread decodes, which lets it work out each scale just once
CHUNK = 4 * SPAN  # the columns that a warp takes in a step
TILE_ROWS, TILE_TOKENS = 16, 8  # of one tensor-core instruction
PIECE = 16  # bytes in one asynchronous copy
SPAN_PIECES = 2 * SPAN // PIECE  # of activations
SPAN_PITCH = (SPAN_PIECES + 1) * PIECE  # an odd number of pieces puts neighbouring threads in other banks
TABLE_PITCH = 32 * 4  # an entry of a format's table has a copy for each bank


class MmaConfig(NamedTuple):
    """A CTA of `warps_n` × `warps_k` warps. A warp has `warp_tiles` tiles of rows, and every `warps_k`th chunk of them.

    A cluster of `split_k` CTAs has the same rows, and each CTA its own stretch of columns. A stage holds one
    step of the CTA: packed rows, then activations, then the format's staged scales.
    """

    format: str
    block_m: int
    warp_tiles: int
    warps_n: int
    warps_k: int
    num_stages: int
    split_k: int
    scales: int  # staged for each span

    @property
    def threads(self) -> int:
        return 32 * self.warps_n * self.warps_k

    @property
    def block_n(self) -> int:
        return TILE_ROWS * self.warp_tiles * self.warps_n

    @property
    def block_k(self) -> int:
        return CHUNK * self.warps_k

    @property
    def alignment(self) -> int:
        """Of a span's blocks. Where that is less than a piece, a row is copied with what precedes it in its piece."""
        return WEIGHT_FORMATS[self.format].alignment(SPAN)

    @property
    def batches(self) -> int:
        """How many lots a step's copies begin in. All at once, they queue up in front of the loads from shared memory.

        No load moves past a copy. That takes too many registers where loads are narrow or a stage has many activations,
        and formats with staged scales gain nothing by it.
        """
        if self.scales or self.alignment < 4 or (self.block_m > 16 and self.warps_k > 1):
            return 1
        return SPAN_PIECES if self.num_stages > 2 else SPAN_PIECES // 2

    def packed_bytes(self, weights: int) -> int:
        return WEIGHT_FORMATS[self.format].packed_bytes(weights)

    @property
    def chunk_bytes(self) -> int:
        return self.packed_bytes(CHUNK)

    @property
    def row_pieces(self) -> int:
        return -(-(self.packed_bytes(self.block_k) + PIECE - self.alignment) // PIECE)

    @property
    def row_pitch(self) -> int:
        return (self.row_pieces | 1) * PIECE

    @property
    def activations_start(self) -> int:
        return self.block_n * self.row_pitch

    @property
    def scales_start(self) -> int:
        return self.activations_start + self.warps_k * self.block_m * 4 * SPAN_PITCH

    @property
    def stage_bytes(self) -> int:
        return self.scales_start + 2 * self.warp_tiles * self.scales * self.threads * 4

    @property
    def table_start(self) -> int:
        return self.num_stages * self.stage_bytes

    @property
    def shared_bytes(self) -> int:
        return self.table_start + WEIGHT_FORMATS[self.format].table_entries * TABLE_PITCH
