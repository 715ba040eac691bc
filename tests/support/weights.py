"""Packed weights for tests."""

import numpy as np

import quantplan as qp

GGUF_FORMATS = [format.value for format in qp.GgufBlockFormat]


def any_blocks(rng, format, count):
    """Random bytes for `count` weights, which makes every sort of scale: huge, subnormal, infinite and NaN."""
    format = qp.GgufBlockFormat(format)
    return rng.integers(0, 256, (count // format.block_size, format.block_bytes), np.uint8)


def any_nf4(rng, count, block_size):
    """Codes and their `absmax`."""
    absmax = rng.uniform(0.01, 2, -(-count // block_size)).astype(np.float32)
    return rng.integers(0, 256, -(-count // 2), np.uint8), absmax


def write_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
