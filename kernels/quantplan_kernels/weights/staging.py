"""How the tensor-core product divides its work and lays out shared memory. The host sizes its launch from this."""

from typing import NamedTuple

from quantplan_kernels.weights.gguf import GGUF_FORMATS

SPAN = 64  # neighbouring weights of a row that one thread decodes, which lets it work out each scale just once
CHUNK = 4 * SPAN  # the columns that a warp takes in a step
TILE_ROWS, TILE_TOKENS = 16, 8  # of one tensor-core instruction
PIECE = 16  # bytes in one asynchronous copy
SPAN_PIECES = 2 * SPAN // PIECE  # of activations
SPAN_PITCH = (SPAN_PIECES + 1) * PIECE  # an odd number of pieces puts neighbouring threads in other banks
NF4_TABLE_BYTES = 256 * 32 * 4  # two levels for each byte of codes, with a copy for each bank


class Staging(NamedTuple):
    """A block of `down` × `across` warps. A warp has `tiles` tiles of rows, and every `across`th chunk of them.

    A cluster of `parts` blocks has the same rows, and each block its own stretch of columns. A stage holds one
    step of the block: packed rows, then activations, then NF4's scales.
    """

    format: str
    tokens: int
    tiles: int
    down: int
    across: int
    stages: int
    parts: int
    scales: int  # the `absmax` values in a span: 1 or 2 for NF4, and 0 for GGUF

    @property
    def threads(self) -> int:
        return 32 * self.down * self.across

    @property
    def rows(self) -> int:
        return TILE_ROWS * self.tiles * self.down

    @property
    def columns(self) -> int:
        return CHUNK * self.across

    @property
    def alignment(self) -> int:
        """Of a span's blocks. Where that is less than a piece, a row is copied with what precedes it in its piece."""
        return PIECE if self.scales else GGUF_FORMATS[self.format].alignment(SPAN)

    @property
    def batches(self) -> int:
        """How many lots a step's copies begin in. All at once, they queue up in front of the loads from shared memory.

        No load moves past a copy. That takes too many registers where loads are narrow or a stage has many activations,
        and NF4 gains nothing by it.
        """
        if self.scales or self.alignment < 4 or (self.tokens > 16 and self.across > 1):
            return 1
        return SPAN_PIECES if self.stages > 2 else SPAN_PIECES // 2

    def packed_bytes(self, weights: int) -> int:
        if self.scales:
            return weights // 2
        return weights // GGUF_FORMATS[self.format].weights * GGUF_FORMATS[self.format].size

    @property
    def chunk_bytes(self) -> int:
        return self.packed_bytes(CHUNK)

    @property
    def row_pieces(self) -> int:
        return -(-(self.packed_bytes(self.columns) + PIECE - self.alignment) // PIECE)

    @property
    def row_pitch(self) -> int:
        return (self.row_pieces | 1) * PIECE

    @property
    def activations_start(self) -> int:
        return self.rows * self.row_pitch

    @property
    def scales_start(self) -> int:
        return self.activations_start + self.across * self.tokens * 4 * SPAN_PITCH

    @property
    def stage_bytes(self) -> int:
        return self.scales_start + 2 * self.tiles * self.scales * self.threads * 4

    @property
    def table_start(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def shared_bytes(self) -> int:
        return self.table_start + NF4_TABLE_BYTES * bool(self.scales)
