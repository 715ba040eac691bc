"""Each mainloop's tile shape and its layout of shared memory (smem). The host sizes its launches from these."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from quantplan_kernels.dsl.cuda.pipeline import BARRIER_BYTES, MOST_STAGES, Pipeline
from quantplan_kernels.dsl.lanes import Lanes
from quantplan_kernels.formats.weights.format import WeightFormat
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS
from quantplan_kernels.jobs.gemm.routing import MOST_SLOTS_IN_SHARED, slots_start

WARP, WARPGROUP = 32, 128  # threads
VECTOR = 16  # bytes in a thread's widest access, and in one `cp.async`
SPAN = 64  # neighbouring weights of a row that one thread decodes, which lets it work out each scale just once
CHUNK = 4 * SPAN  # the K extent of the four threads that share a row of an MMA's A operand
SLICE_BYTES = 128  # of K in one row of a swizzled smem tile. A *K slice* feeds four MMAs
TABLE_PITCH = 4 * WARP  # an entry of a format's lookup table has a copy for each bank
SPAN_SUM_TOKENS = 2  # for so few, each of a row's four threads can have columns of the MMA to itself
BOX_ROWS, BOX_WORD = 16, 8  # of the few-token kernel's tensor map; and the bytes that it counts in
STAGED_ROWS = 4  # of the MMA's B, that a warp of the staging kernel copies
BATCHES_AT_ONCE = 4  # of 32 slots, whose counts a thread adds up at once when a CTA sorts
SORT_COUNTS_START = 4 * WARP  # each warp's total comes before those counts
FLAG_BYTES = 128  # of stream-K's flags for each CTA: eight for each of its warps


def swizzled(row: Lanes, vector: Lanes | int) -> Lanes:
    """Return where a vector of a row lies under the 128-byte swizzle of TMA and `wgmma`."""
    return row * SLICE_BYTES + ((row ^ vector) & 7) * VECTOR


def odd_pitch(size: int) -> int:
    """Round a row's bytes up to an odd number of vectors, which puts the next row in other banks."""
    return (-(-size // VECTOR) | 1) * VECTOR


def sort_batches(slots: Any) -> Any:
    """Return the batches in which a CTA sorts so many slots, for an int or for `Lanes`."""
    return (slots + WARP - 1 >> 5) + BATCHES_AT_ONCE - 1 & -BATCHES_AT_ONCE


@dataclass(frozen=True)
class PersistentConfig:
    """A persistent CTA has one producer warpgroup, and consumer warpgroups that each have 64 rows of the MMA's A."""

    hopper: bool  # it has `wgmma` and TMA, where other cards have `mma.sync` and `cp.async`
    shared_limit: int  # the bytes that a CTA may have
    block_m: int
    block_n: int
    cluster: int  # CTAs that share the loading of the MMA's B by multicast

    @property
    def tokens(self) -> int:
        """Those of a tile."""
        return self.block_m

    @property
    def block_k(self) -> int:
        raise NotImplementedError

    @property
    def cluster_shape(self) -> tuple[int, int]:
        """The cluster's tiles along M and along N."""
        raise NotImplementedError

    @property
    def consumers(self) -> int:
        raise NotImplementedError

    @property
    def pipelines(self) -> tuple[Pipeline, ...]:
        raise NotImplementedError

    @property
    def setmaxnreg_counts(self) -> tuple[int, int] | None:
        """A producer's registers and a consumer's, if they trade by `setmaxnreg`."""
        raise NotImplementedError

    @property
    def threads(self) -> int:
        return self.consumers + WARPGROUP

    @property
    def accumulators(self) -> int:
        """A consumer thread's share of a tile."""
        return self.block_m * self.block_n // self.consumers

    @property
    def partial_bytes(self) -> int:
        """The size of the accumulators that one CTA hands over under stream-K."""
        return 4 * self.accumulators * self.consumers

    @property
    def partials_in_flight(self) -> int:
        """A thread has registers to load the partial accumulators of so many other workers at once."""
        return min(4, max(1, 96 // self.accumulators))

    @property
    def handoff(self) -> Pipeline:
        """This has no memory of its own: it only tells when the partial accumulators have been written."""
        return Pipeline(0, 0, 1, self.pipelines[-1].barriers + int(self.pipelines[-1].num_stages) * BARRIER_BYTES)

    @property
    def shared_bytes(self) -> int:
        return self.handoff.barriers + BARRIER_BYTES


@dataclass(frozen=True)
class PackedConfig(PersistentConfig):
    """Packed weights are the MMA's A, decoded in registers, and tokens are its B.

    A stage of weights is one `CHUNK` of `block_n` rows, and then any staged scales.
    """

    format: str
    round_once: bool  # weights are decoded in f32, and not in the activations' 16 bits
    activation_bits: int  # with 32, a token is two columns of bf16, its rounding and the rest, and so is a weight
    transposed: bool
    scales: int  # staged for each span
    skewed: bool  # a chunk of a row may start within a vector
    gathers: bool  # the CTA gathers its tokens from the activation, and no launch ahead stages them
    sorts: bool  # it sorts the experts' slots too

    @property
    def weight_format(self) -> WeightFormat:
        return WEIGHT_FORMATS[self.format]

    @property
    def splits_f32(self) -> bool:
        return self.activation_bits == 32

    @property
    def interleaved(self) -> bool:
        """Whether weights are decoded in the order of an interleaved `Span`. The activations are staged to match."""
        return self.weight_format.interleaves and self.activation_bits == 16 and not self.transposed

    @property
    def tokens(self) -> int:
        return self.block_m // (1 + self.splits_f32)

    @property
    def block_k(self) -> int:
        return self.block_n if self.transposed else CHUNK

    @property
    def k_slices(self) -> int:
        """The K slices in a K tile."""
        return self.block_k * min(self.activation_bits, 16) // 8 // SLICE_BYTES

    @property
    def slices_per_stage(self) -> int:
        """The K slices in a stage of activations."""
        is_single = self.transposed or self.block_m > 96 or not (self.hopper or self.gathers)
        return min(self.k_slices, 1 if is_single else 2 if self.block_m > 48 else 4)

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return 1, self.cluster

    @property
    def consumers(self) -> int:
        return 2 * self.block_n

    @property
    def registers(self) -> int:
        """Each thread's at launch. They leave room on the SM for a CTA of any kernel that stages activations."""
        return (64 if self.gathers else 60) * 1024 // self.threads & -8

    @property
    def setmaxnreg_counts(self) -> tuple[int, int]:
        of_producer = 80 if self.gathers else 48  # a gatherer holds eight tokens' vectors
        return of_producer, (self.registers * self.threads - of_producer * WARPGROUP) // self.consumers & -8

    @property
    def alignment(self) -> int:
        """That of a chunk's first byte."""
        return self.weight_format.alignment(SPAN) if self.skewed else VECTOR

    @property
    def row_vectors(self) -> int:
        return -(-(self.weight_format.packed_bytes(CHUNK) + VECTOR - self.alignment) // VECTOR)

    @property
    def swizzles_weights(self) -> bool:
        return self.row_vectors * VECTOR == SLICE_BYTES and not self.skewed

    @property
    def row_pitch(self) -> int:
        return SLICE_BYTES if self.swizzles_weights else odd_pitch(self.row_vectors * VECTOR)

    @property
    def scales_start(self) -> int:
        return self.block_n * self.row_pitch

    @property
    def scale_pitch(self) -> int:
        return CHUNK // SPAN * self.scales * 4

    @property
    def has_table(self) -> bool:
        return bool(self.weight_format.table_entries) and not self.round_once

    @property
    def sorted_table_bytes(self) -> int:
        """There may be an expert for each thread. The epilogue reads up to a tile past the last slot."""
        tiles = MOST_SLOTS_IN_SHARED // self.block_m + self.threads
        return self.sorts * (slots_start(tiles) + 2 * (MOST_SLOTS_IN_SHARED + self.block_m))

    @property
    def sorted_table_start(self) -> int:
        return super().shared_bytes

    @property
    def shared_bytes(self) -> int:
        return self.sorted_table_start + self.sorted_table_bytes

    def can_sort(self, slots: int, experts: int) -> bool:
        """The sort keeps in the stages a row of u16 counts for each batch of slots, and one for the first places."""
        fits = SORT_COUNTS_START + 2 * (sort_batches(slots) + 1) * experts + VECTOR <= self.pipelines[0].barriers
        return fits and slots <= MOST_SLOTS_IN_SHARED and experts <= self.threads

    @property
    def scratch_start(self) -> int:
        """Scratch holds the decoded weights where they are transposed, or else the format's lookup table."""
        return int(self.pipelines[0].num_stages * self.pipelines[0].stage_bytes)

    @property
    def pipelines(self) -> tuple[Pipeline, Pipeline]:
        """Those of the activations and of the weights. Weights come from further away, so they get the most room."""
        scratch = self.has_table * self.weight_format.table_entries * TABLE_PITCH
        scratch = self.block_n // 64 * self.block_k * SLICE_BYTES if self.transposed else scratch
        room = self.shared_limit - scratch - self.sorted_table_bytes - 2560  # for barriers, and a staging CTA
        activation_stage_bytes = self.slices_per_stage * self.block_m * SLICE_BYTES
        weight_stage_bytes = self.scales_start + self.block_n * self.scale_pitch
        fewest = 3 if self.slices_per_stage == 4 and not self.gathers else 4  # stages that the activations need
        weight_stages = max(2, min(8, (room - fewest * activation_stage_bytes) // weight_stage_bytes))
        activation_stages = min(8, (room - weight_stages * weight_stage_bytes) // activation_stage_bytes)
        weights_start = activation_stages * activation_stage_bytes + scratch
        barriers = weights_start + weight_stages * weight_stage_bytes
        activations = Pipeline(0, activation_stage_bytes, activation_stages, barriers, self.cluster)
        return activations, Pipeline(
            weights_start, weight_stage_bytes, weight_stages, barriers + activation_stages * BARRIER_BYTES
        )

    @property
    def fits(self) -> bool:
        return int(self.pipelines[0].num_stages) >= 3


@dataclass(frozen=True)
class ScaledConfig(PersistentConfig):
    """Both operands are 8-bit codes. Tokens are the MMA's A, and a stage is one K slice of them and of the weights."""

    registers = 168  # each thread's at launch, where there are three warpgroups

    @property
    def block_k(self) -> int:
        return SLICE_BYTES

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return self.cluster, 1

    @property
    def consumers(self) -> int:
        return 2 * self.block_m

    @property
    def setmaxnreg_counts(self) -> tuple[int, int] | None:
        return (40, 232) if self.consumers > WARPGROUP else None

    @property
    def partial_bytes(self) -> int:
        """A vector more for each thread holds its row's sum of weights."""
        return super().partial_bytes + VECTOR * self.consumers

    @property
    def warp_shape(self) -> tuple[int, int]:
        """A warp's tokens and rows. `mma.sync` takes both through registers, and so gains from a squarer shape."""
        return (16, self.block_n) if self.hopper else (32, self.block_n // 2)

    @property
    def weights_start(self) -> int:
        return self.block_m * SLICE_BYTES

    @property
    def channels_start(self) -> int:
        """The epilogue keeps a scale, a bias and a sum of weights there for each row."""
        return self.pipelines[0].barriers - 3 * 4 * self.block_n

    @property
    def pipelines(self) -> tuple[Pipeline]:
        stage, of_rows = (self.block_m + self.block_n) * SLICE_BYTES, 3 * 4 * self.block_n
        stages = min(16, (self.shared_limit - of_rows - BARRIER_BYTES) // (stage + BARRIER_BYTES))
        return (Pipeline(0, stage, stages, stages * stage + of_rows, self.cluster),)


@dataclass(frozen=True)
class FewTokensConfig:
    """What the few-token kernel on packed weights is compiled for. Its stages' sizes are launch arguments."""

    format: str
    hopper: bool  # weights come by TMA, and not by `cp.async`
    block_m: int  # the most tokens: `SPAN_SUM_TOKENS`, or else whole eights
    warp_rows: int  # 16 or 32
    alignment: int  # of a span's codes
    span_runs: int  # the scales of a span that lie outside its codes
    sums_experts: bool
    shares_sm: bool  # an SM has room for two CTAs, so that the next launch can start fetching while this one runs

    consumer_warps = 8
    consumers = WARP * consumer_warps

    @property
    def sums_by_span(self) -> bool:
        """Whether each thread has the sums of its own span, which it can scale in place of each weight."""
        return self.block_m == SPAN_SUM_TOKENS

    @property
    def token_tiles(self) -> int:
        """The MMAs, of eight columns each, that a fragment of weights takes."""
        return -(-self.block_m // 8)

    @property
    def interleaved(self) -> bool:
        """Whether consumers reorder the activations, so as to decode the weights of an interleaved `Span`."""
        return WEIGHT_FORMATS[self.format].interleaves and self.warp_rows > 16 and self.block_m <= 8

    @property
    def producer_warps(self) -> tuple[int, int, int]:
        """Those that load weights, those that load activations, and those that run the epilogue."""
        return (2, 1, 1) if self.shares_sm else (2 if self.hopper else 4, 2, 2)

    @property
    def threads(self) -> int:
        return self.consumers + WARP * sum(self.producer_warps)

    @property
    def registers(self) -> int:
        return 2**16 // (self.threads + -self.threads % WARPGROUP) // (1 + self.shares_sm) & -8

    @property
    def zeros_start(self) -> int:
        """A span of zeros stands there for activations. The barriers of three pipelines come first."""
        return 3 * MOST_STAGES * BARRIER_BYTES

    @property
    def table_start(self) -> int:
        return self.zeros_start + 2 * SPAN

    @property
    def stages_start(self) -> int:
        return self.table_start + WEIGHT_FORMATS[self.format].table_entries * TABLE_PITCH


SPAN_PITCH = odd_pitch(2 * SPAN)  # of a span of activations in the few-token kernel


class ScaledFewTokensConfig(NamedTuple):
    """Each warp leaves its accumulators in smem: a row for each token, and eight for the sums of the weights."""

    block_m: int
    block_n: int

    @property
    def pitch(self) -> int:
        """In accumulators. The excess puts a warp's stores in different banks."""
        return self.block_n + 4

    @property
    def warp_bytes(self) -> int:
        return 4 * self.pitch * (self.block_m + 8)
