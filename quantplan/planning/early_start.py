"""Letting a small kernel between two GEMMs start before the one ahead has ended, by PDL."""

from quantplan.core.vocabulary import ArchSku
from quantplan.interop.devices import Device
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.launch import Launch

_FEW_CTAS = 4  # for each SM


def starting_early(launch: Launch, arch: ArchSku, device: Device) -> Launch:
    """Return the launch with PDL, if the instructions of its SKU have that. Its kernel must call `start_early`.

    A few CTAs would all crowd onto the first SMs that fall free, and take twice as long there. So they ask for shared
    memory that they never use, which lets no SM take more than its share of them.
    """
    if arch not in (ArchSku.SM90, ArchSku.SM90A):
        return launch
    share = max(1, ceil_div(launch.work, device.sm_count))
    spreads = share <= _FEW_CTAS and launch.cluster == 1
    return launch._replace(pdl=True, shared_bytes=spreads * device.shared_bytes // (share + 1))
