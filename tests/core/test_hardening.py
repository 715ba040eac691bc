"""What a demanding user would try: nonsense, long runs, crowds and huge tensors."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from math import inf, nan

import numpy as np
import pytest
import torch
from pydantic import ValidationError

import quantplan as qp
from quantplan import functional as F
from quantplan.reference import evaluate
from quantplan.verification import samples
from tests.support.harness import args_for, assert_same_bits, needs_gpu, python
from tests.support.problems import TYPES, random_descriptors, random_fields

NONSENSE = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**40,
    2**64,
    10**400,
    0.5,
    nan,
    inf,
    1j,
    "",
    "f32",
    "\0",
    b"s8",
    (),
    [2, 3],
]
NONSENSE += [(-1,), (2**40, 2**40), (0, 2**40), (1,) * 9, (nan,), {}, {1}, object(), int, np.float16, np.zeros(2)]


def test_any_fields_give_a_plan_or_a_documented_error():
    rng, outcomes = np.random.default_rng(0), set()
    for number in range(20_000):
        kind = TYPES[number % len(TYPES)]
        fields = random_fields(rng, kind) | {rng.choice([*kind.model_fields]): NONSENSE[rng.integers(len(NONSENSE))]}
        try:
            plan = qp.select(kind(**fields), device=("sm_80", "sm_90")[rng.integers(2)])
        except (ValidationError, qp.UnsupportedError) as error:
            outcomes.add(type(error))
        else:
            outcomes.add(qp.Plan)
            assert qp.read_descriptor(plan.descriptor.model_dump_json()) == plan.descriptor
            assert "chosen" in plan.explain()
            assert all(0 < getattr(step, "work", 1) < 2**31 for step in plan._program.launches), plan.descriptor
    assert outcomes == {ValidationError, qp.UnsupportedError, qp.Plan}


def spoilt(rng, array, others):
    """Something in the place of a sound operand. Some of these are sound too."""
    if rng.random() < 0.3 or array is None:
        return NONSENSE[rng.integers(len(NONSENSE))]
    ways = [
        lambda: array[None],
        lambda: array.reshape(-1)[1:],
        lambda: np.asfortranarray(array),
        lambda: np.broadcast_to(array, array.shape),
        lambda: array.view(f"i{array.itemsize}"),
        lambda: np.frombuffer(bytearray(1) + array.tobytes(), array.dtype, offset=1).reshape(array.shape),
        lambda: array.tolist(),
        lambda: others[rng.integers(len(others))],
        lambda: array.copy(),
    ]
    return ways[rng.integers(len(ways))]()


@pytest.mark.parametrize("op", ["Quantize", "FakeQuantizeBackward", "DynamicQuantize", "MxDequantize", "Nf4Quantize"])
def test_any_arguments_give_the_right_answer_or_an_error_and_no_write(op):
    rng, outcomes = np.random.default_rng(1), set()
    for desc in random_descriptors(rng, 2, [getattr(qp, f"{op}Descriptor")]):
        desc = desc.model_copy(update={"shape": tuple(min(extent, 64) for extent in desc.shape)})
        plan = qp.select(desc, device="cpu")
        written = {name: one for name, one in plan.operands.items() if one.role == "output"}
        for _ in range(150):
            given = samples.exact_inputs(rng, desc)
            args = args_for(desc, **given, **{n: samples.any_bits(rng, o.shape, o.element) for n, o in written.items()})
            arrays = [*given.values(), *(getattr(args, name) for name in written)]
            name = rng.choice([field.name for field in dataclasses.fields(args)])
            setattr(args, name, spoilt(rng, getattr(args, name), arrays))
            before, inputs = [array.copy() for array in arrays], dataclasses.asdict(args)
            try:
                plan.run(args, workspace=np.empty(plan.workspace_size, np.uint8))
            except qp.QuantPlanError:
                outcomes.add("refused")
                assert [array.tobytes() for array in arrays] == [array.tobytes() for array in before]
            else:
                outcomes.add("ran")
                read = {name: value for name, value in inputs.items() if name not in written and value is not None}
                for name, expected in evaluate(desc, **read).items():
                    assert_same_bits(getattr(args, name).reshape(expected.shape), expected, f"{name} of {desc!r}")
    assert outcomes == {"ran", "refused"}


def test_a_million_calls_and_ten_thousand_shapes_take_no_more_memory(device):
    script = """
import resource, sys, torch, quantplan as qp
x = torch.ones(20_000, device=sys.argv[1])
plan = qp.select(qp.UnaryDescriptor(kind="neg", element="f32", shape=(8,)), device=x.device)
args = qp.UnaryArgs(x=x[:8], y=x[8:16])
def peak_after(calls, sizes):
    for size in sizes:
        qp.functional.unary(x[:size], kind="neg")
    for _ in range(calls):
        plan.run(args)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
first = peak_after(1000, range(15_000, 18_000))
print(peak_after(1_000_000, range(10_000)) - first)
"""
    assert int(python(script, device)) < 4096  # KiB


@needs_gpu
def test_many_threads_with_a_stream_each():
    weight = F.nf4_quantize(torch.randn(512, 1024, device="cuda"))
    inputs = [torch.randn(rows, 1024, dtype=torch.bfloat16, device="cuda") for rows in (1, 16, 200, 300) * 4]

    def job(x):
        return F.dynamic_quantize(F.nf4_gemm(x, *weight)).codes

    def on_its_own_stream(x, expected):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(codes, expected) for codes in [job(x) for _ in range(50)])

    alone = [job(x) for x in inputs]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(inputs)) as pool:
        assert all(pool.map(on_its_own_stream, inputs, alone))


@needs_gpu
def test_a_worker_forked_before_the_gpu_is_touched_can_use_it_and_a_later_one_is_told_why_not():
    script = """
import os, quantplan as qp
def work(size):
    try:
        print(qp.select(qp.UnaryDescriptor(kind="neg", element="f32", shape=(size,)), device="cuda").device, flush=True)
    except qp.QuantPlanError as error:
        print(error, flush=True)
for size in (1, 2):
    if not os.fork():
        work(size)
        os._exit(0)
    os.wait()
    work(size)
"""
    early, parent, late, again = python(script).splitlines()
    assert early == parent == again == "cuda:0"
    assert "fork" in late


HUGE = {
    "rows": lambda x: F.dynamic_quantize(x, kind="per_token")[:2],
    "groups": lambda x: F.dynamic_quantize(x, group_size=32, quantized="s4")[:2],
    "tiles": lambda x: F.dynamic_quantize(x, block_shape=(128, 128))[:2],
    "tensor": lambda x: F.dynamic_quantize(x)[:1],
    "columns": lambda x: F.dynamic_quantize(x, axis=1)[:1],
    "gated": lambda x: F.gated_quantize(x, x, 0.5)[:1],
    "mx": lambda x: [F.mx_dequantize(*F.mx_quantize(x, format="nvfp4"), format="nvfp4", element="bf16")],
    "nf4": lambda x: [F.nf4_dequantize(*F.nf4_quantize(x), element="bf16", shape=x.shape)],
    "gguf": lambda x: [F.gguf_dequantize((x.view(torch.uint8)[:, :36864] & 63), format="Q4_K", element="bf16")],
    "unary": lambda x: [F.unary(x, kind="silu")],
    "swiglu": lambda x: [F.gated_activation(x, kind="swiglu")],
    "product": lambda x: [
        F.nf4_gemm(torch.eye(5, 65536, dtype=x.dtype, device=x.device).flip(1), *F.nf4_quantize(x)).T
    ],
}


@needs_gpu
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("name", HUGE)
def test_more_than_2_to_the_32_elements_in_every_schedule(name):
    """The tensor is one stretch of rows many times over, and so must the result be."""
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    stretch = torch.randn(384, 65536, dtype=torch.bfloat16, device="cuda")
    for whole, part in zip(HUGE[name](stretch.repeat(173, 1)), HUGE[name](stretch), strict=True):
        assert all(torch.equal(one, part) for one in whole.split(len(part)))
    del whole
    torch.cuda.empty_cache()
