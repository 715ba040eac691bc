"""Packed layers under `DistributedDataParallel` and FSDP2, in two processes that share one device."""

import copy
import os
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import quantplan as qp
import quantplan.torch as qt


def as_rank(rank, meeting_place, function, *others):
    """The group is never freed. torch would join its threads while holding the GIL, for which one may be waiting."""
    distributed.init_process_group("gloo", meeting_place, timedelta(seconds=120), world_size=2, rank=rank)
    function(rank, *others)
    distributed.barrier()
    os._exit(0)


def on_two_ranks(folder, function, *others):
    torch.multiprocessing.spawn(as_rank, (Path(folder, "store").as_uri(), function, *others), 2)


def network(seed, device):
    """Its packed layers are placed by hand, and below the top."""
    torch.manual_seed(seed)
    packed = qt.Nf4Linear.from_linear(nn.Linear(64, 64)), qt.GgufLinear.from_linear(nn.Linear(64, 64, False))
    model = nn.Sequential(nn.Linear(64, 64), nn.Sequential(*packed))
    model.register_buffer("ordinary", torch.zeros(1))
    return model.to(device)


def train(rank, device):
    model, alone = network(rank, device), network(0, device)
    xs = torch.randn(2, 2, 4, 64).to(device)  # for each rank, two batches
    ddp = DistributedDataParallel(model)
    assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=0)

    versions = [buffer._version for buffer in model[1].buffers()]
    model.ordinary.fill_(rank + 1)
    sum(ddp(x).square().mean() for x in xs[rank]).backward()
    (sum(alone(x).square().mean() for x in xs.flatten(0, 1)) / 2).backward()
    assert_close(*([one.grad for one in each.parameters()] for each in (model, alone)))
    assert model.ordinary.item() == 1
    assert [buffer._version for buffer in model[1].buffers()] == versions

    model[1][0].absmax.fill_(rank)  # a broadcast would undo this
    copied = copy.deepcopy(ddp)
    for one in (ddp, copied):
        one(xs[0, 0]).sum().backward()
        assert one.module[1][0].absmax.unique().tolist() == [rank]


def train_with_no_other_buffers(rank, device):
    model, dense = network(0, device), network(0, device)
    del model.ordinary
    dense[1] = nn.Sequential(*(layer.to_linear() for layer in dense[1]))
    ddp, xs = DistributedDataParallel(model), torch.randn(2, 2, 4, 64).to(device)
    for batches in xs:
        ddp(batches[rank]).square().mean().backward()
        (sum(dense(x).square().mean() for x in batches) / 2).backward()
    assert_close(model[0].weight.grad, dense[0].weight.grad, rtol=1e-3, atol=1e-5)

    fields = {"weight": {"learnable": True}, "activation": {"learnable": True, "mode": "asymmetric"}}
    layer = qt.FakeQuantizedLinear(64, 8, **fields, device=device)
    ddp, optimizer = DistributedDataParallel(layer), torch.optim.Adam(layer.parameters(), 1e-4)
    for step, batches in enumerate(xs):
        ddp((1 + 9 * rank) * batches[rank]).square().mean().backward()
        if not step:
            assert_close(layer.activation_quantizer.scale.squeeze(), (batches[0].max() - batches[0].min()) / 255)
        optimizer.step()
        states = [None, None]
        distributed.all_gather_object(states, layer.state_dict())
        assert_close(*states, rtol=0, atol=0)


def test_ddp_with_only_packed_buffers_and_with_learnt_scales(device, tmp_path):
    on_two_ranks(tmp_path, train_with_no_other_buffers, device)


def test_packed_weights_are_broadcast_at_the_start_and_never_again(device, tmp_path):
    network(0, device)(torch.ones(4, 64, device=device)).sum().backward()  # so that the processes find the kernels
    on_two_ranks(tmp_path, train, device)


def every_kind():
    torch.manual_seed(0)
    makers = (
        qt.Nf4Linear.from_linear,
        qt.GgufLinear.from_linear,
        partial(qt.AffineLinear.from_linear, quantized="u4", group_size=32),
        partial(qt.MxLinear.from_linear, format="nvfp4"),
        qt.ScaledLinear.from_linear,
    )
    return nn.Sequential(nn.Linear(64, 64), *(make(nn.Linear(64, 64)) for make in makers))


def train_in_shards(rank):
    model, alone, mesh = qt.shardable(every_kind()), every_kind(), distributed.init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    xs = torch.randn(2, 2, 4, 64)  # for each step, each rank's batch
    for batches in xs:
        model(batches[rank]).square().mean().backward()
        (sum(alone(x).square().mean() for x in batches) / 2).backward()
    gradients = {name: one.grad.full_tensor() for name, one in model.named_parameters() if one.requires_grad}
    assert_close(gradients, {name: one.grad for name, one in alone.named_parameters()})
    held = sum(one.to_local().nbytes for one in model.parameters() if not one.requires_grad)
    assert 2 * held == sum(one.nbytes for name, one in alone.named_buffers() if one.dim() and "layout" not in name)

    policy, x = MixedPrecisionPolicy(torch.bfloat16), xs[0, 0].bfloat16()
    mixed = fully_shard(qt.shardable(every_kind()[:2]), mesh=mesh, mp_policy=policy)
    with pytest.raises(qp.InvalidProblemError, match="floats=False"):
        mixed(x)
    mixed = fully_shard(qt.shardable(every_kind()[:2], floats=False), mesh=mesh, mp_policy=policy)
    assert torch.equal(mixed(x), alone[:2].bfloat16()(x))
    with pytest.raises(qp.UnsupportedError, match="run one batch first"):
        fully_shard(qt.FakeQuantizedLinear(64, 8, weight={"learnable": True}), mesh=mesh)(xs[0, 0])


@pytest.mark.skipif(torch.__version__ < "2.12", reason="FSDP2 takes no parameter of integers")
def test_each_rank_holds_half_of_a_shardable_model(tmp_path):
    every_kind()(torch.ones(4, 64)).sum().backward()
    on_two_ranks(tmp_path, train_in_shards)
