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
    names = (one.operand + part for one in maps for part in ("", "_padding"))
    places = itemgetter(*(word_names.index(name) if name in word_names else -1 for name in names))
    encoded = _encoder(maps)
    return lambda words: encoded(places(words))


@lru_cache(maxsize=1024)
def _encoder(maps: tuple[TensorMap, ...]) -> Callable[[tuple[int, ...]], bytes]:
    """Return a function of each operand's address and its rows' padding. Hashing `maps` is too slow for every call."""
    return lru_cache(maxsize=1024)(lambda places: b"".join(map(_encode, maps, places[0::2], places[1::2])))


@lru_cache(maxsize=2**14)
def _encode(one: TensorMap, address: int, padding: int) -> bytes:
    """Return zeros where a kernel will find that it has to do without TMA."""
    strides = [axis.stride + axis.padding * padding for axis in one.axes]
    if not one.row_bytes or any(size % 16 for size in (address, *strides)):
        return bytes(MAP_BYTES)
    api = driver.api()
    wide, narrow, swizzles = api.cuuint64_t, api.cuuint32_t, api.CUtensorMapSwizzle
    made = driver.call(
        "cuTensorMapEncodeTiled",
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * one.word_bytes}"),
        1 + len(one.axes),
        address,
        [wide(one.row_bytes // one.word_bytes), *(wide(axis.extent) for axis in one.axes)],
        [*map(wide, strides)],
        [narrow(one.box_bytes // one.word_bytes), *(narrow(axis.box) for axis in one.axes)],
        [narrow(1)] * (1 + len(one.axes)),
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzles.CU_TENSOR_MAP_SWIZZLE_128B if one.swizzled else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(made.getPtr(), MAP_BYTES)
