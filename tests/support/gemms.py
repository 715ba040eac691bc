"""A GEMM of each kind of weight, and the check of every candidate against the reference."""

import numpy as np

import quantplan as qp
from quantplan.core.plan import skus_for
from quantplan.interop.devices import device_name, open_device
from quantplan.reference import gemm, scaled_gemm
from quantplan.verification.findings import gemm_inputs
from tests.support.harness import assert_follows_reference, run

_BLOCKWISE = {"activation_kind": "per_group", "weight_kind": "per_block"}
_OWN_FIELDS = {
    "u4": (
        qp.AffineGemmDescriptor,
        {"kind": "per_group", "group_size": 128, "quantized": "u4", "zero_point_element": "u8"},
    ),
    "s4 by 48": (
        qp.AffineGemmDescriptor,
        {"kind": "per_group", "group_size": 48, "quantized": "s4", "scale_element": "f16"},
    ),
    "s8": (qp.AffineGemmDescriptor, {"kind": "per_channel"}),
    "fp8": (qp.AffineGemmDescriptor, {"kind": "per_block", "block_shape": (128, 128), "quantized": "fp8e4m3"}),
    "NF4": (qp.Nf4GemmDescriptor, {}),
    **{name: (qp.MxGemmDescriptor, {"format": name}) for name in ("mxfp4", "mxfp8", "nvfp4")},
    "w8a8": (qp.ScaledGemmDescriptor, {}),
    "fp8 blocks": (qp.ScaledGemmDescriptor, {"quantized": "fp8e4m3", **_BLOCKWISE}),
}
UNBLOCKED = [name for name, (kind, _) in _OWN_FIELDS.items() if kind is not qp.ScaledGemmDescriptor]


def gemm_of(weight, m, n, k, element="bf16", **more):
    """`weight` is a key of the table above, or a GGUF format."""
    kind, own = _OWN_FIELDS.get(weight, (qp.GgufGemmDescriptor, {"format": weight}))
    return kind(element=element, m=m, n=n, k=k, **own, **more)


def inputs_of(desc, seed=0):
    rng = np.random.default_rng(seed)
    return (
        scaled_gemm.plausible_inputs(desc, rng) if isinstance(desc, qp.ScaledGemmDescriptor) else gemm_inputs(rng, desc)
    )


def every_candidate(desc, device, **limits):
    """A preference for each one that serves, and on a GPU for each that serves with sm_80's instructions."""
    found = {}
    for newest in (True, False):
        preference = qp.PlanPreference(allow_sm90a=newest, **limits)
        for sku in skus_for(desc, preference, open_device(device_name(device))):
            found.setdefault(sku.id, preference.model_copy(update={"variant": sku.variant}))
    assert found, f"no candidate serves {desc!r} on {device}"
    return [*found.values()]


def assert_all_keep_their_guarantees(desc, device, inputs=None, offsets=None, **limits):
    inputs = inputs or inputs_of(desc)
    truth = (scaled_gemm if isinstance(desc, qp.ScaledGemmDescriptor) else gemm).truth(desc, **inputs)
    for preference in every_candidate(desc, device, **limits):
        plan = qp.select(desc, preference, device=device)
        if plan.precision_guarantee.max_ulp == 0:
            assert_follows_reference(desc, device, preference, offsets, **inputs)
        else:
            error = truth.error(run(desc, device, preference, offsets, **inputs)["output"])
            assert error <= plan.precision_guarantee.max_relative_error, plan
