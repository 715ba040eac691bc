"""How the tensor-core GEMMs of codes divide their work and lay out shared memory. The host sizes launches from this."""

from typing import NamedTuple

from quantplan_kernels.dsl.cuda.ring import BARRIER_BYTES, Ring
from quantplan_kernels.schedules.cuda.gemm.persistent.config import PANEL_PITCH, WARPGROUP

_MOST_STAGES = 16


class FewTokensConfig(NamedTuple):
    """Each warp leaves its sums in shared memory: a row for each token, and eight for the sums of the weights."""

    block_m: int
    block_n: int

    @property
    def pitch(self) -> int:
        """In sums. The excess puts a warp's stores in different banks."""
        return self.block_n + 4

    @property
    def warp_bytes(self) -> int:
        return 4 * self.pitch * (self.block_m + 8)


class TiledConfig(NamedTuple):
    """A CTA has one warpgroup that loads, and one that multiplies for each 64 of its `block_m` tokens.

    A stage is 128 terms of the tokens and then of `block_n` rows of weights, swizzled.
    """

    hopper: bool
    shared_limit: int  # the bytes that a CTA may have
    block_m: int
    block_n: int
    cluster: int = 1  # CTAs with neighbouring tokens, which share the loading of weights

    @property
    def consumers(self) -> int:
        return self.block_m // 64 * WARPGROUP

    @property
    def threads(self) -> int:
        return self.consumers + WARPGROUP

    @property
    def warp_shape(self) -> tuple[int, int]:
        """A warp's tokens and rows. `mma.sync` takes both through registers, and so gains from a squarer one."""
        return (16, self.block_n) if self.hopper else (32, self.block_n // 2)

    @property
    def weights_start(self) -> int:
        """Within a stage."""
        return self.block_m * PANEL_PITCH

    @property
    def ring(self) -> Ring:
        """After its stages come a scale, a bias and a sum of weights for each row, and then its barriers."""
        stage, of_rows = (self.block_m + self.block_n) * PANEL_PITCH, 3 * 4 * self.block_n
        stages = min(_MOST_STAGES, (self.shared_limit - of_rows) // (stage + BARRIER_BYTES))
        return Ring(0, stage, stages, stages * stage + of_rows, self.cluster)

    @property
    def shared_bytes(self) -> int:
        return self.ring.barriers + self.ring.stages * BARRIER_BYTES
