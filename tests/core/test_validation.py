"""Bad arguments get an error that names them, and nothing is written."""

import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import quantplan as qp
from quantplan.verification.running import SENTINEL

DESC = qp.QuantizeDescriptor(kind="per_channel", element="f32", shape=(4, 8), axis=0)
X = np.arange(32, dtype=np.float32).reshape(4, 8)
HALVES = np.full(4, 0.5, np.float32)
CODES = (2 * X).astype(np.int8)


def good_args(**changes):
    output = np.full((4, 8), SENTINEL, np.uint8).view(np.int8)
    return qp.QuantizeArgs(**{"input": X, "scale": HALVES, "output": output} | changes)


def ref(**changes):
    return replace(qp.TensorRef(X.ctypes.data, X.nbytes, X.shape, (8, 1), "f32", "cpu"), **changes)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


class OnlyDlpack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def assert_refused(plan, args, error, message):
    before = np.asarray(args.output).copy()
    for call in (plan.can_implement, plan.run):
        with pytest.raises(error, match=message) as caught:
            call(args)
    np.testing.assert_array_equal(args.output, before)
    return caught.value


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scale": np.ones(3, np.float32)}, qp.InvalidProblemError, r"scale: expected shape \(4,\), got \(3,\)"),
        ({"scale": np.ones((2, 2), np.float32)}, qp.InvalidProblemError, "scale: expected shape"),
        ({"input": X.reshape(8, 4)}, qp.InvalidProblemError, "input: expected shape"),
        ({"input": X.reshape(1, 4, 8)}, qp.InvalidProblemError, "input: expected shape"),
        ({"input": X.astype(np.float64)}, qp.InvalidProblemError, r"input: expected f32 \(float32\), got float64"),
        ({"input": X.astype(">f4")}, qp.InvalidProblemError, "input: expected f32"),
        ({"zero_point": np.zeros(4, np.int64)}, qp.InvalidProblemError, "zero_point: expected i32"),
        ({"input": X.tolist()}, qp.InvalidProblemError, "input: expected an array .* got list"),
        ({"scale": None}, qp.InvalidProblemError, "scale: expected an array .* got None"),
        ({"scale": 0.5}, qp.InvalidProblemError, "scale: expected an array .* got float"),
        ({"input": ref(device="cuda:0")}, qp.InvalidProblemError, "input: expected an array on cpu, got cuda:0"),
        ({"input": torch.empty(4, 8, device="meta")}, qp.InvalidProblemError, "on cpu, got meta"),
        ({"input": ref(pointer=0)}, qp.InvalidProblemError, "input: .* null address"),
        ({"output": read_only(CODES)}, qp.InvalidProblemError, "output: expected a writable array"),
        ({"input": np.asfortranarray(X)}, qp.UnsupportedError, r"input: .* got strides \(1, 4\)"),
        ({"input": X[::-1]}, qp.UnsupportedError, "input: expected dense rows a fixed distance"),
        ({"input": ref(strides=(16, 1))}, qp.BufferTooSmallError, "input: expected at least 224 bytes"),
        ({"input": ref(strides=(16, 2))}, qp.UnsupportedError, "input: expected dense rows"),
        ({"scale": torch.ones(1).expand(4)}, qp.UnsupportedError, "scale: expected a dense"),
        ({"input": torch.ones(4, 8).to_sparse()}, qp.UnsupportedError, "input: expected a dense tensor, got a sparse"),
        ({"input": torch._neg_view(torch.ones(4, 8))}, qp.UnsupportedError, "input: .* resolve_neg"),
        ({"input": ref(pointer=X.ctypes.data + 2)}, qp.MisalignedOperandError, "input: .* divisible by 4"),
        ({"input": ref(byte_length=127, strides=None)}, qp.BufferTooSmallError, "input: .* 128 bytes, got 127"),
    ],
)
def test_bad_operands(changes, error, message):
    assert_refused(qp.select(DESC, device="cpu"), good_args(**changes), error, message)


def test_size_errors_carry_their_figures_through_pickle():
    error = assert_refused(
        qp.select(DESC, device="cpu"), good_args(input=ref(byte_length=4)), qp.QuantPlanError, "input"
    )
    copy = pickle.loads(pickle.dumps(error))
    assert (copy.needed, copy.got, str(copy)) == (128, 4, str(error))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("scale", bad) for bad in (0, -0.0, -1.0, np.nan, np.inf, 1e-8, 7e4, 10**400, True, "1", 1j)),
        *(("zero_point", bad) for bad in (-9, 8, 1.0, True, 2**70)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_numbers(name, value):
    desc = qp.QuantizeDescriptor(kind="per_tensor", element="f16", scale_element="f16", shape=(4, 8), q_min=-8, q_max=7)
    args = good_args(**{"input": X.astype(np.float16), "scale": 1} | {name: value})
    assert_refused(qp.select(desc, device="cpu"), args, qp.InvalidProblemError, f"^{name}: ")


def test_an_operand_that_the_plan_does_not_have():
    plan = qp.select(DESC.model_copy(update={"quantized": "fp8e4m3"}), device="cpu")
    args = good_args(output=np.zeros((4, 8), ml_dtypes.float8_e4m3fn), zero_point=np.zeros(4, np.int32))
    assert_refused(plan, args, qp.InvalidProblemError, "zero_point: expected None")


def test_args_of_another_op_and_a_stream_on_the_cpu():
    plan = qp.select(DESC, device="cpu")
    args = qp.DequantizeArgs(input=X, scale=1, output=CODES)
    assert_refused(plan, args, qp.InvalidProblemError, "expected QuantizeArgs, got DequantizeArgs")
    with pytest.raises(qp.InvalidProblemError, match="stream: expected None"):
        plan.run(good_args(), stream=7)


@pytest.mark.parametrize(
    "changes", [{"pointer": -8}, {"shape": (4, 8.0)}, {"strides": (1,)}, {"element": "c64"}, {"device": "tpu"}]
)
def test_bad_tensor_refs(changes):
    with pytest.raises(qp.InvalidProblemError, match=f"TensorRef.{next(iter(changes))}"):
        ref(**changes)


def test_only_an_elementwise_output_exactly_in_place_may_overlap():
    plan = qp.select(qp.FakeQuantizeDescriptor(kind="per_tensor", element="f32", shape=(40,)), device="cpu")
    memory = np.arange(80, dtype=np.float32)
    for output, scale in ((memory[1:41], 2), (memory[39:79], 2), (memory[40:], memory[79:])):
        args = qp.FakeQuantizeArgs(input=memory[:40], scale=scale, output=output)
        assert_refused(plan, args, qp.InvalidProblemError, "output: expected to lie apart from")
    plan.run(qp.FakeQuantizeArgs(input=memory[:40], scale=memory[40:41], output=memory[:40]))
    assert memory.tolist() == [0] * 21 + [40] * 19 + list(range(40, 80))
    codes = X.copy().view(np.int8).reshape(-1)
    args = good_args(input=codes.view(np.float32).reshape(4, 8), output=codes[:32].reshape(4, 8))
    assert_refused(qp.select(DESC, device="cpu"), args, qp.InvalidProblemError, "apart from input")


@pytest.mark.parametrize(
    "changes",
    [
        {"input": read_only(X)},
        {"input": ref()},
        {"input": ref(strides=None, byte_length=999)},
        {"input": OnlyDlpack(X)},
        {"input": torch.nn.Parameter(torch.from_numpy(X))},
        {"scale": torch.full((1, 4), 0.5).T},
        {"scale": ref(shape=(4, 1), strides=(1, 99), pointer=HALVES.ctypes.data)},
        {"output": torch.zeros(4, 8, dtype=torch.int8)},
    ],
)
def test_operands_of_every_kind_are_used_in_place(changes):
    plan, args = qp.select(DESC, device="cpu"), good_args(**changes)
    assert plan.can_implement(args) is None
    plan.run(args)
    np.testing.assert_array_equal(args.output, CODES)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda args: args.input.resize_(2, 8), qp.InvalidProblemError, "input: expected shape"),
        (lambda args: args.input.as_strided_((4, 8), (1, 4)), qp.UnsupportedError, "input: expected dense rows"),
        (lambda args: setattr(args.input, "data", args.input.half()), qp.InvalidProblemError, "input: expected f32"),
        (lambda args: args.input.untyped_storage().resize_(0), qp.InvalidProblemError, "input: .* storage is freed"),
        (lambda args: setattr(args, "input", args.input.to("meta")), qp.InvalidProblemError, "got meta"),
        (lambda args: setattr(args, "input", torch._neg_view(args.input)), qp.UnsupportedError, "resolve_neg"),
        (lambda args: setattr(args, "input", misaligned_tensor()), qp.MisalignedOperandError, "input"),
        (lambda args: setattr(args, "scale", -0.5), qp.InvalidProblemError, "scale: expected a number"),
        (lambda args: args.input.set_(args.output.untyped_storage(), 0, (4, 8)), qp.InvalidProblemError, "overlap"),
    ],
)
def test_a_call_like_an_earlier_good_one_is_still_checked(spoil, error, message):
    plan = qp.select(qp.QuantizeDescriptor(kind="per_tensor", element="f32", shape=(4, 8)), device="cpu")
    for scale in (1.0, 0.5):
        args = qp.QuantizeArgs(input=torch.tensor(X), scale=scale, output=torch.zeros(16, 8, dtype=torch.int8)[:4])
        plan.run(args)
        np.testing.assert_array_equal(args.output, X / scale)
    spoil(args)
    assert_refused(plan, args, error, message)


def misaligned_tensor():
    return torch.frombuffer(bytearray(X.nbytes + 1), dtype=torch.float32, offset=1).view(X.shape)
