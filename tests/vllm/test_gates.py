"""Which MLPs may have their activation moved into a GEMM."""

import pytest
from torch import nn

from quantplan.vllm.gates import only_activates


def usual(self, x):
    x, _ = self.gate_up_proj(x)
    return self.act_fn(x)


def scaling_the_gate(self, x):
    x, _ = self.gate_up_proj(x)
    x[:, :4] *= 2
    return self.act_fn(x)


def adding_the_bias(self, x):
    x, bias = self.gate_up_proj(x)
    return self.act_fn(x + bias)


def reading_it_too(self, x):
    x, _ = self.gate_up_proj(x)
    return self.act_fn(x) + x[:, :4]


def activating_more(self, x):
    return self.act_fn(self.gate_up_proj(x)[0]) + self.act_fn(x)


def branching(self, x):
    return usual(self, x) if x.sum() > 0 else x


@pytest.mark.parametrize(
    "forward", [usual, scaling_the_gate, adding_the_bias, reading_it_too, activating_more, branching]
)
def test_only_an_mlp_that_does_nothing_between_the_two(forward):
    mlp = type("Mlp", (nn.Module,), {"forward": forward})()
    mlp.gate_up_proj, mlp.act_fn = nn.Identity(), nn.Identity()
    assert only_activates(mlp, "act_fn") == (forward is usual)
