"""The readers on one layer's tensors, with values worked out by hand."""

import pytest
import torch

import quantplan as qp
from quantplan.torch.readers import read_awq, read_compressed_tensors, read_fp8, read_gptq


def words(value, *shape):
    return torch.full(shape, value).to(torch.int32)


def gptq(k, n, code, qzeros, scales, **others):
    scales = torch.tensor(scales).half()[:, None].repeat(1, n)
    tensors = {"qweight": words(code * 0x11111111, k // 8, n), "qzeros": words(qzeros, len(scales), n // 8)}
    return {**tensors, "scales": scales, **others}


@pytest.mark.parametrize(
    ("version", "qzeros", "expected"),
    [(1, 0x77777777, [4] * 8), (2, 0x88888888, [4] * 8), (1, 0x7777773F, [36, 20, *[4] * 6])],
)
def test_gptq_zero_points(version, qzeros, expected):
    layer = read_gptq(gptq(8, 8, 9, qzeros, [0.5]), group_size=-1, version=version)
    assert layer.dequantize().sum(1).tolist() == expected


def test_gptq_act_order():
    layer = read_gptq(gptq(64, 8, 9, 0x77777777, [1, 4], g_idx=torch.arange(64) % 2), group_size=32)
    assert layer(torch.tensor([1.0, 0] * 32)).tolist() == [32] * 8


def test_a_short_last_group():
    layer = read_gptq(gptq(48, 8, 9, 0x77777777, [1, 4], g_idx=torch.arange(48) // 32), group_size=32)
    assert layer.dequantize()[0].tolist() == [1] * 32 + [4] * 16


def test_awq_nibbles():
    tensors = {"x.qweight": words(0x75316420, 192, 3), "x.qzeros": words(0, 6, 3), "x.scales": torch.ones(6, 24).half()}
    assert read_awq(tensors, "x.", group_size=32)(torch.ones(192)).tolist() == [192 * (j % 8) for j in range(24)]


def test_compressed_tensors_with_padded_words_and_act_order():
    tensors = {"weight_packed": words(0x99999999, 3, 2), "weight_shape": torch.tensor([3, 12])}
    tensors |= {"weight_scale": torch.tensor([[1.0, 4]] * 3), "weight_zero_point": torch.tensor([[0x876, 0x888]]).int()}
    scheme = {"weights": {"num_bits": 4, "group_size": 6, "symmetric": False}}
    layer = read_compressed_tensors(tensors | {"weight_g_idx": torch.arange(12) % 2}, scheme=scheme)
    assert layer.dequantize().tolist() == [[3, 4] * 6, [2, 4] * 6, [1, 4] * 6]


def test_fp8_with_one_scale_and_a_static_input():
    tensors = {"weight": torch.full((2, 16), 2).to(torch.float8_e4m3fn), "weight_scale": torch.tensor([0.25])}
    layer = read_fp8(tensors | {"input_scale": torch.tensor(2.0)}, blocks=False, static=True)
    assert layer(torch.full((1, 16), 1e4)).tolist() == [[16 * 0.5 * 448 * 2] * 2]


@pytest.mark.parametrize(
    ("changes", "fields", "message"),
    [
        ({"g_idx": torch.zeros(64).int()}, {}, "g_idx: expected 32 columns in each group"),
        ({"g_idx": torch.arange(64) % 2 - 1}, {}, "g_idx: expected 32 columns in each group"),
        ({"bias": torch.ones(9)}, {}, r"bias: expected shape \(8,\), got \(9,\)"),
        ({"scales": torch.ones(2, 8).int()}, {}, "scales: expected torch.float16 or"),
        ({}, {"group_size": 64}, r"scales: expected shape \(1, 8\), got \(2, 8\)"),
        ({}, {"group_size": 0}, "group_size: expected a positive integer"),
        ({}, {"bits": 5}, "bits: expected 2 or 3 or 4 or 8, got 5"),
    ],
)
def test_errors_name_the_layer(changes, fields, message):
    tensors = {f"up.{key}": one for key, one in (gptq(64, 8, 9, 0, [1, 4]) | changes).items()}
    with pytest.raises(qp.QuantPlanError, match=f"^up(.|: ){message}"):
        read_gptq(tensors, "up.", **{"group_size": 32} | fields)
