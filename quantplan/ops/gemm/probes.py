"""Problems that between them reach every kernel of a GEMM on packed weights."""

from quantplan.core.op import Fields, every
from quantplan.interop.elements import ElementKind

_BACKWARD = every(m=[60, 125, 250], n=[256], k=[768, 800, 2**14, 2**14 + 32], transposed=[True])


def problems(element: ElementKind, sm_count: int) -> list[Fields]:
    if sm_count:
        return [*_for_one_weight(element, sm_count), *_BACKWARD, *_for_experts(sm_count)]
    routed = every(m=[3], n=[152], k=[768], experts=[5], top_k=[2], transposed=[False, True])
    return [*every(m=[1, 3, 5, 60], n=[37], k=[768]), _BACKWARD[0], *routed]


def _for_one_weight(element: ElementKind, sm_count: int) -> list[Fields]:
    """Small weights, and ones that give each SM a tile of each size."""
    rows = [5, 37, *(each * sm_count - 3 for each in (32, 56, 64, 112, 128, 144, 224))]
    few = every(m=[1, 5, 13, 21, 33, 60], n=rows)
    many = every(m=[7, 15, 23, 31, 47, 63, 95, 127, 159, 191, 223, 255], n=[37, 128 * sm_count - 3, 192 * sm_count - 3])
    many += [*every(m=[255], n=[60 * sm_count]), *every(m=[159], n=[64 * sm_count - 3])]
    narrow = [*few, *many] if element is not ElementKind.F32 else many[:12] + few[:1]
    return [*({**one, "k": 2048} for one in narrow), *({**one, "k": 2080} for one in many)]


def _for_experts(sm_count: int) -> list[Fields]:
    """A tile follows the mean of an expert's tokens."""
    grouped = every(m=[7, 20, 40], experts=[2], top_k=[2])
    grouped += every(m=[256], experts=[32], top_k=[1, 3, 4, 6, 10, 15, 20, 25, 29])
    grouped += every(m=[7, 95, 192], experts=[2], top_k=[2], transposed=[True])
    single = every(m=[1], n=[5, 16 * sm_count - 3], k=[2048, 2080], experts=[2], top_k=[2])
    return [*({**one, "n": 152, "k": k} for one in grouped for k in (768, 800)), *single]
