"""libggml's encoders and decoders."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import gguf
import numpy as np

import quantplan as qp

FORMATS = [format for format in qp.GgufBlockFormat if format not in ("Q8_1", "Q8_K")]  # those are never in a file


@cache
def _library(folder: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(folder / "libggml-base.so"))
    library.ggml_quantize_chunk.argtypes = c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p
    library.ggml_validate_row_data.argtypes = c_int, c_void_p, c_size_t
    library.ggml_validate_row_data.restype = library.ggml_quantize_requires_imatrix.restype = c_bool
    return library


def quantize(
    folder: Path, format: qp.GgufBlockFormat, x: np.ndarray, importance: np.ndarray | None = None, threads: int = 1
) -> np.ndarray:
    """Both are dense f32. A format that demands an importance gets ones in place of none."""
    library, kind, (rows, width) = _library(folder), gguf.GGMLQuantizationType[format], x.shape
    if importance is None and library.ggml_quantize_requires_imatrix(kind):
        importance = np.ones(width, np.float32)
    blocks = np.empty((rows, width // format.block_size * format.block_bytes), np.uint8)
    step, weights = -(-rows // threads), None if importance is None else importance.ctypes.data

    def some_rows(first: int) -> None:
        count = min(step, rows - first)
        library.ggml_quantize_chunk(kind, x.ctypes.data, blocks.ctypes.data, first * width, count, width, weights)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(some_rows, range(0, rows, step)))
    return blocks


def dequantize(folder: Path, format: qp.GgufBlockFormat, blocks: np.ndarray) -> np.ndarray:
    """It first checks them as llama.cpp does a file's."""
    library = _library(folder)
    if not library.ggml_validate_row_data(gguf.GGMLQuantizationType[format], blocks.ctypes.data, blocks.nbytes):
        raise ValueError(f"libggml refuses these {format} blocks")
    x = np.empty((len(blocks), blocks.shape[1] // format.block_bytes * format.block_size), np.float32)
    decode = getattr(library, f"dequantize_row_{format.lower().replace('_k', '_K')}")
    decode(c_void_p(blocks.ctypes.data), c_void_p(x.ctypes.data), c_int64(x.size))
    return x
