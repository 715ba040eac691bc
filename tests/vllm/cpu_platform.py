"""A platform plug-in on which vLLM's wheel for CUDA runs on a CPU: the few C++ ops that it needs are plain torch."""

import os
from unittest.mock import patch

import torch
from vllm.platforms.cpu import CpuPlatform


class TorchOnlyPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel has none for a CPU."""

    @classmethod
    def check_and_update_config(cls, config):
        """Keep the piecewise compiler that a GPU gets, which `CpuPlatform` would turn off."""
        compilation = config.compilation_config
        asked = compilation.mode, compilation.backend
        with patch.dict(os.environ):  # in which it would have every worker spawned
            super().check_and_update_config(config)
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        compilation.mode, compilation.backend = asked
        compilation.custom_ops, compilation.compile_sizes = ["none"], []
        compilation.pass_config.fuse_norm_quant = compilation.pass_config.fuse_act_quant = False

    @classmethod
    def get_attn_backend_cls(cls, *arguments, **keywords):
        """Every worker calls this before it runs anything, and late enough for these modules to be importable."""
        from vllm import _custom_ops
        from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
        from vllm.v1.attention.backends import cpu_attn
        from vllm.v1.sample.ops import topk_topp_sampler as sampler

        FixFunctionalizationPass.__call__ = nothing  # it names ops of the missing library
        cpu_attn.ops.cpu_attn_get_scheduler_metadata = nothing
        cpu_attn.ops.cpu_attn_reshape_and_cache = write_cache
        cpu_attn.ops.cpu_attention_with_kv_cache = attention
        sampler.apply_top_k_top_p_cpu = sampler.apply_top_k_top_p_triton = sampler.apply_top_k_top_p_pytorch
        _custom_ops.topk_softmax = route
        return super().get_attn_backend_cls(*arguments, **keywords)


def nothing(*arguments, **keywords):
    return None


def write_cache(key, value, key_cache, value_cache, slots, *others, **keywords):
    """A cache is `(blocks, heads, tokens, features)`. A slot of -1 is padding."""
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            block, place = divmod(slot, key_cache.shape[2])
            key_cache[block, :, place], value_cache[block, :, place] = key[token], value[token]


def attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **keywords):
    """Causal, with any sliding window and gpt-oss's sinks."""
    window, sinks, heads = keywords["sliding_window"], keywords["s_aux"], query.shape[1]
    for request, length in enumerate(seq_lens.tolist()):
        new, past = slice(*query_start_loc[request : request + 2].tolist()), torch.arange(length)
        blocks, places = block_table[request, past // key_cache.shape[2]].long(), past % key_cache.shape[2]
        keys, values = (
            cache[blocks, :, places].float().repeat_interleave(heads // cache.shape[1], 1)
            for cache in (key_cache, value_cache)
        )
        ages = past[length - len(query[new]) :, None] - past
        scores = torch.einsum("qhd,khd->hqk", query[new].float(), keys) * scale
        scores = scores.masked_fill((ages < 0) | (ages >= (window if window > 0 else length)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(ages), 1)], -1)
        output[new] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values)


def route(weights, ids, unused, logits, renormalize=False, *others, **keywords):
    top = torch.topk(torch.softmax(logits.float(), -1), ids.shape[-1])
    weights.copy_(top.values / top.values.sum(-1, keepdim=True) if renormalize else top.values)
    ids.copy_(top.indices)


def map_slots(starts, positions, block_table, slots, block_size, *others):
    requests = torch.repeat_interleave(starts.diff().long())
    own = positions[: len(requests)]
    slots[: len(own)] = block_table[requests, own // block_size] * block_size + own % block_size


torch.ops._C.init_cpu_memory_env = torch.ops._C.silu_and_mul = torch.ops._C.gelu_new = nothing
torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
