"""What sm_90 adds: programmatic dependent launch (PDL), by which a kernel starts before the one ahead has ended,
and clusters of CTAs that share memory.
"""

from quantplan_kernels.dsl.cuda.ptx import ptx, statement
from quantplan_kernels.dsl.lanes import DType, Lanes, i32
from quantplan_kernels.dsl.target import target


def let_the_next_kernel_start() -> None:
    if target().sm >= 90:
        statement("griddepcontrol.launch_dependents;")


def wait_for_the_kernel_ahead() -> None:
    """Until this returns, no operand may be read or written."""
    if target().sm >= 90:
        statement("griddepcontrol.wait;")


def start_early() -> None:
    """This is all of PDL for a kernel that has nothing to do before its operands are ready."""
    let_the_next_kernel_start()
    wait_for_the_kernel_ahead()


def cluster_barrier() -> None:
    """It publishes nothing. By default it would, and wait on device memory to do so."""
    statement("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


def publish_shared_memory() -> None:
    """A barrier after which the CTAs of a cluster can read what each has written to its own shared memory."""
    statement("fence.release.sync_restrict::shared::cta.cluster;")
    cluster_barrier()


def load_from(cta: Lanes, address: Lanes, dtype: DType) -> Lanes:
    """A float in the shared memory of a CTA of this cluster, which must not end before a later barrier."""
    there = ptx("mapa.shared::cluster.u32 $0, $1, $2;", i32, address, cta)
    return ptx(f"ld.shared::cluster.f{8 * dtype.itemsize} $0, [$1];", dtype, there, volatile=True)
