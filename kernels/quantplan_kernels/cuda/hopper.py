"""What sm_90 adds: kernels that start before the one ahead has ended, and clusters of blocks that share memory."""

from quantplan_kernels.cuda import shared
from quantplan_kernels.cuda.ptx import ptx, statement
from quantplan_kernels.lanes import Lanes, i32


def let_the_next_kernel_start() -> None:
    statement("griddepcontrol.launch_dependents;")


def wait_for_the_kernel_ahead() -> None:
    """Until this returns, no operand may be read or written."""
    statement("griddepcontrol.wait;")


def cluster_barrier() -> None:
    statement("barrier.cluster.arrive; barrier.cluster.wait;")


def store_in(block: Lanes, offset: Lanes, x: Lanes) -> None:
    """Write an f32 to the shared memory of a block of this cluster."""
    there = ptx("mapa.shared::cluster.u32 $0, $1, $2;", i32, shared.address_of(offset), block)
    statement("st.shared::cluster.f32 [$0], $1;", there, x)
