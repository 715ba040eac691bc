"""Tensor maps for a call. One holds an address, so the latest are kept: a model's weights come round again."""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter

from quantplan.runtime import driver
from quantplan.runtime.launch import Launch, TensorMap, Words
from quantplan_kernels.dsl.cuda.tma import MAP_BYTES


def getter(launch: Launch, word_names: tuple[str, ...]) -> Callable[[Words], bytes] | None:
    if not (maps := launch.tensor_maps):
        return None
    places = itemgetter(*(word_names.index(one.operand + part) for one in maps for part in ("", "_value")))
    return lambda words: _encoded(maps, places(words))


@lru_cache(maxsize=2**14)
def _encoded(maps: tuple[TensorMap, ...], places: tuple[int, ...]) -> bytes:
    """Nothing, where a kernel will find that it has to do without TMA.

    `places` has each matrix's address and its row gap. Only a matrix of bytes may have a gap.
    """
    if any(place % 16 for place in places) or any(one.row_bytes % 16 or not one.row_bytes for one in maps):
        return b""
    return b"".join(map(_encode, maps, places[0::2], places[1::2]))


@lru_cache(maxsize=2**14)
def _encode(one: TensorMap, address: int, gap: int) -> bytes:
    api = driver.api()
    wide, narrow, swizzles = api.cuuint64_t, api.cuuint32_t, api.CUtensorMapSwizzle
    made = driver.call(
        "cuTensorMapEncodeTiled",
        api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
        2,
        address,
        [wide(one.row_bytes // 4), wide(one.rows)],
        [wide(one.row_bytes + gap)],
        [narrow(one.box_bytes // 4), narrow(one.box_rows)],
        [narrow(1)] * 2,
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzles.CU_TENSOR_MAP_SWIZZLE_128B if one.swizzled else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(made.getPtr(), MAP_BYTES)
