"""The tensor memory accelerator, which copies into shared memory and counts the bytes off on an mbarrier."""

from quantplan_kernels.dsl.cuda.ptx import ptx, statement
from quantplan_kernels.dsl.lanes import Lanes, i32, i64

TENSOR_MAPS = "tensor_maps"  # a kernel's last parameter, if it names it
MAP_BYTES, MOST_MAPS = 128, 2

_TO_SHARED = "shared::cluster.global.mbarrier::complete_tx::bytes"


def tensor_map(number: int) -> Lanes:
    return ptx(f"{{.reg .u64 at; mov.u64 at, {TENSOR_MAPS}; cvta.param.u64 $0, at;}}", i64) + number * MAP_BYTES


def eviction_policy(priority: str) -> Lanes:
    return ptx(f"createpolicy.fractional.L2::evict_{priority}.b64 $0, 1.0;", i64)


def copy(destination: Lanes, source: Lanes, size: int, barrier: Lanes, cluster: int = 1) -> None:
    """One stretch of bytes, to the same place in every CTA of a cluster."""
    multicast, mask = _multicast(cluster)
    statement(f"cp.async.bulk.{_TO_SHARED}{multicast} [$0], [$1], {size}, [$2]{mask};", destination, source, barrier)


def copy_box(
    destination: Lanes, map: Lanes, word: Lanes, row: Lanes, barrier: Lanes, policy: Lanes, cluster: int = 1
) -> None:
    """The box of a matrix whose corner is there. What lies outside the matrix becomes zeros."""
    multicast, mask = _multicast(cluster)
    text = f"cp.async.bulk.tensor.2d.{_TO_SHARED}{multicast}.L2::cache_hint [$0], [$1, {{$2, $3}}], [$4]{mask}, $5;"
    statement(text, destination, map, word, row, barrier, policy)


def _multicast(cluster: int) -> tuple[str, str]:
    return (".multicast::cluster", f", {2**cluster - 1}") if cluster > 1 else ("", "")


def prefetch(start: Lanes, end: Lanes) -> None:
    """Into L2, which is coherent, so this is safe before the kernel ahead has ended."""
    statement("cp.async.bulk.prefetch.L2.global [$0], $1;", start, (end - start).to(i32))


def prefetch_box(map: Lanes, word: Lanes, row: Lanes) -> None:
    statement("cp.async.bulk.prefetch.tensor.2d.L2.global [$0, {$1, $2}];", map, word, row)


def publish_to_async() -> None:
    """After this, TMA and `wgmma` see what the thread has seen written to shared memory.

    Nor can TMA overtake a load of the thread's, so it comes before the release of a stage that was read by loads.
    """
    statement("fence.proxy.async.shared::cta;")
