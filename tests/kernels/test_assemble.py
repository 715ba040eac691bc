"""`tools.assemble` notices a kernel that does not fit a card."""

import pytest

import quantplan as qp
from tools.assemble import assemble, breaches, kernels_of


def last_kernel(architecture, m, variant):
    desc = qp.Nf4GemmDescriptor(element="bf16", m=m, n=4096, k=4096)
    return [*kernels_of(qp.select(desc, qp.PlanPreference(variant=variant), device=architecture))][-1]


def test_a_tile_for_one_card_is_too_large_for_another():
    kernel = last_kernel("sm_100", 128, "persistent_mma")
    usage = assemble(kernel, "sm_100")
    assert not [*breaches(kernel.launch, usage, "sm_100")]
    assert "more than 101376" in next(breaches(kernel.launch, usage, "sm_120"))
    assert eval(kernel.source("sm_100")).sku == kernel.sku


def test_static_shared_memory_is_counted():
    assert assemble(last_kernel("sm_86", 1, "dot"), "sm_86").static_bytes > 0


def test_hoppers_instructions_assemble_for_no_later_card():
    with pytest.raises(RuntimeError, match="wgmma"):
        assemble(last_kernel("sm_90", 16, "wgmma"), "sm_100")
