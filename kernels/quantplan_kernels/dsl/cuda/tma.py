"""The tensor memory accelerator, which copies into shared memory and counts the bytes off on an mbarrier."""

from collections.abc import Sequence

from quantplan_kernels.dsl.cuda.ptx import ptx, statement
from quantplan_kernels.dsl.lanes import Lanes, i32, i64, unify

TENSOR_MAPS = "tensor_maps"  # a kernel's last parameter, if it names it
MAP_BYTES, MOST_MAPS = 128, 2

_TO_SHARED = "shared::cluster.global.mbarrier::complete_tx::bytes"


def tensor_map(number: int) -> Lanes:
    return ptx(f"{{.reg .u64 at; mov.u64 at, {TENSOR_MAPS}; cvta.param.u64 $0, at;}}", i64) + number * MAP_BYTES


def prefetch_map(map: Lanes) -> None:
    statement("prefetch.tensormap [$0];", map)


def eviction_policy(priority: str) -> Lanes:
    return ptx(f"createpolicy.fractional.L2::evict_{priority}.b64 $0, 1.0;", i64)


def copy(destination: Lanes, source: Lanes, size: Lanes | int, barrier: Lanes, cluster: int = 1) -> None:
    """One stretch of bytes, to the same place in every CTA of a cluster."""
    multicast, mask = _multicast(cluster)
    statement(
        f"cp.async.bulk.{_TO_SHARED}{multicast} [$0], [$1], $3, [$2]{mask};", destination, source, *unify(barrier, size)
    )


def copy_box(
    destination: Lanes, map: Lanes, corner: Sequence[Lanes], barrier: Lanes, policy: Lanes, cluster: int = 1
) -> None:
    """Copy the box at these coordinates, the innermost first. What lies outside the tensor becomes zeros."""
    multicast, mask = _multicast(cluster)
    name = f"cp.async.bulk.tensor.{len(corner)}d.{_TO_SHARED}{multicast}.L2::cache_hint"
    statement(f"{name} [$0], [$1, {_places(4, corner)}], [$2]{mask}, $3;", destination, map, barrier, policy, *corner)


def _places(first: int, corner: Sequence[Lanes]) -> str:
    return "{" + ", ".join(f"${first + axis}" for axis in range(len(corner))) + "}"


def _multicast(cluster: int) -> tuple[str, str]:
    return (".multicast::cluster", f", {2**cluster - 1}") if cluster > 1 else ("", "")


def prefetch(start: Lanes, end: Lanes) -> None:
    """Into L2, which is coherent, so this is safe before the kernel ahead has ended."""
    statement("cp.async.bulk.prefetch.L2.global [$0], $1;", start, (end - start).to(i32))


def prefetch_box(map: Lanes, corner: Sequence[Lanes]) -> None:
    statement(f"cp.async.bulk.prefetch.tensor.{len(corner)}d.L2.global [$0, {_places(1, corner)}];", map, *corner)


def fence_async_proxy() -> None:
    """After this, TMA and `wgmma` see what the thread has seen written to shared memory.

    Nor can TMA overtake a load of the thread's, so it comes before the release of a stage that was read by loads.
    """
    statement("fence.proxy.async.shared::cta;")
