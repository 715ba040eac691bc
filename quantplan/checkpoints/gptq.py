"""GPTQ, which stores the weight's transpose."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantplan.checkpoints.integers import affine_layer, as_bytes, count_groups, pack, unpack
from quantplan.checkpoints.repository import Repository
from quantplan.checkpoints.scheme import Scheme, expect, matches
from quantplan.checkpoints.stored import FLOATS, Stored, reading
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch import AffineLinear

_GPTQMODEL = re.compile(r"gptqmodel:(\d+)(?:\.(\d+))?", re.IGNORECASE)


class TransposedIntegers(Scheme):
    """What GPTQ and AWQ have in common. AutoGPTQ, GPTQModel, Optimum and auto-round record how they tuned a model."""

    harmless = """
        act_data_type act_dynamic act_group_aware act_group_size act_sym amp batch_size block_name_to_quantize
        cache_block_outputs damp_auto_increment damp_percent dataset disable_exllama enable_minmax_tuning
        enable_norm_bias_tuning enable_quanted_input exllama_config gradient_accumulate_steps iters low_gpu_mem_usage lr
        max_input_length method minmax_lr model_name_or_path model_seqlen module_name_preceding_first_block
        modules_in_block_to_quantize mse nsamples pack_dtype pad_token_id quant_block_list scale_dtype seqlen
        supported_types to_quant_block_names tokenizer true_sequential use_cuda_fp16 use_exllama
    """
    act_bits: int | None = None
    data_type: str = "int"

    def model_post_init(self, context: Any) -> None:
        expect("act_bits", self.act_bits or 16, 16, 32)
        expect("data_type", self.data_type, "int", "int_sym", "int_asym")


class Gptq(TransposedIntegers):
    method = "gptq"
    harmless = "backend"
    bits: int
    group_size: int = -1
    sym: bool = False
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str | None = None  # its other name
    is_marlin_format: bool = False
    model_file_base_name: str | None = None
    meta: dict[str, Any] | None = None
    dynamic: dict[str, dict[str, Any]] | None = None  # for layers that differ, by a pattern of their names

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        formats = {"marlin" * self.is_marlin_format, *self._formats} - {""}
        expect("checkpoint_format", " and ".join(sorted(formats)) or "gptq", "gptq", "gptq_v2")
        expect("bits", self.bits, 2, 3, 4, 8)

    @property
    def _formats(self) -> list[str]:
        return [one.lower() for one in (self.checkpoint_format, self.format) if one]

    @classmethod
    def find(cls, config: Mapping[str, Any], repository: Repository) -> Mapping[str, Any] | None:
        return repository.json("quantize_config.json")

    def file_stems(self) -> list[str]:
        return [self.model_file_base_name or f"gptq_model-{self.bits}bit-{self.group_size}g"]

    def layer(self, stored: Stored, name: str) -> AffineLinear:
        for pattern, rule in (self.dynamic or {}).items():
            if matches(pattern.removeprefix("+:"), stored.prefix[:-1]):
                return Gptq.model_validate(self.model_dump() | rule | {"dynamic": None}).layer(stored, name)
        bits, size = self.bits, self.group_size
        packed = as_bytes(stored.take("qweight", (None, None), torch.int32).T)
        if packed.shape[1] % (12 if bits == 3 else 4):
            raise InvalidProblemError(f"{stored.prefix}qweight: expected 3 words for each 32 codes of 3 bits")
        n, k = len(packed), packed.shape[1] * 8 // bits
        scale = stored.take("scales", (count := count_groups(k, size), n), *FLOATS)
        zero_point = self._zero_points(stored.take("qzeros", (count, ceil_div(n * bits, 32)), torch.int32), n)
        groups, is_reordered = None, self.desc_act and count > 1 and not self._has_static_groups
        if is_reordered or stored.has("g_idx"):
            groups = stored.take("g_idx", (k,), torch.int32, torch.int64)
        if bits < 4:  # they are held in 4, and the middle of their range stays the middle
            offset = 8 - 2 ** (bits - 1)
            packed, zero_point, bits = pack(unpack(packed, bits) + offset, 4), zero_point + offset, 4
        return affine_layer(packed, scale.T, zero_point.T, stored.bias(n), bits=bits, group_size=size, groups=groups)

    @property
    def _has_static_groups(self) -> bool:
        return self.static_groups or (self.meta or {}).get("static_groups") is True

    def _zero_points(self, words: Tensor, n: int) -> Tensor:
        """Version 1 stores each less 1. GPTQModel subtracts from whole words, so that a 0 borrows from the next."""
        bits, codes = self.bits, unpack(words, self.bits)[:, :n]
        if self.sym:  # its writers disagree on whether to subtract
            middle = 2 ** (bits - 1)
            if not ((codes == middle).all() or (codes == middle - 1).all()):
                raise InvalidProblemError(f"qzeros: expected every zero point to be {middle}, as sym is true")
            return torch.full_like(codes, middle)
        if "gptq_v2" in self._formats:
            return codes
        if maker := _GPTQMODEL.search(str((self.meta or {}).get("quantizer"))):
            if bits != 3:
                return unpack(words + (2**32 - 1) // (2**bits - 1), bits)[:, :n]
            if (int(maker[1]), int(maker[2] or 0)) < (7, 7):  # which subtracts from each code, where some did not
                raise UnsupportedError(f"qzeros: expected version 1 in 3 bits from GPTQModel 7.7 on, got {maker[0]}")
        return (codes + 1) & (1 << bits) - 1


def read_gptq(
    tensors: Mapping[str, Tensor],
    prefix: str = "",
    *,
    bits: int = 4,
    group_size: int = 128,
    version: int = 1,
    **config: Any,
) -> AffineLinear:
    """From `qweight`, `qzeros`, `scales` and any `g_idx`. `version` is 2 for `checkpoint_format: gptq_v2`.

    `config` has other keys of the checkpoint's `quantization_config`. Pass its `meta`, which tells how version 1 wraps.
    """
    with reading(tensors, prefix) as stored:
        if version not in (1, 2):
            raise UnsupportedError(f"version: expected 1 or 2, got {version!r}")
        fields = {"bits": bits, "group_size": group_size, **({"format": "gptq_v2"} if version == 2 else {})}
        return Gptq.model_validate(fields | config).layer(stored, prefix)
