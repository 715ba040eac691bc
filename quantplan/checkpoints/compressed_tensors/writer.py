"""Writing layers as compressed-tensors."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

import quantplan.torch as qt
from quantplan.checkpoints.compressed_tensors.reader import ACTIVATION_KINDS, WEIGHT_KINDS
from quantplan.checkpoints.integers import as_bytes, as_words, flip_signs, pack
from quantplan.checkpoints.stored import blaming
from quantplan.ops.scaled_gemm.problem import GROUP
from quantplan.runtime.errors import UnsupportedError
from quantplan.torch.nn.linear import PackedLinear

_Written: TypeAlias = tuple[dict[str, Any], dict[str, Tensor]]  # a layer's scheme, and its tensors
_STRATEGIES = {kind: strategy for strategy, kind in (ACTIVATION_KINDS | WEIGHT_KINDS).items()}


def write(modules: Mapping[str, Any], dense: list[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the `quantization_config` and the tensors of some named packed layers. `dense` names the other linears."""
    state, targets = dict[str, Tensor](), defaultdict(list)
    for name, layer in modules.items():
        with blaming(name):
            scheme, tensors = _written(layer)
        if layer.bias is not None:
            tensors["bias"] = layer.bias
        state |= {f"{name}.{key}": one.detach().cpu().contiguous() for key, one in tensors.items()}
        targets[json.dumps(scheme)].append(name)
    groups = [
        json.loads(one) | {"targets": names if len(targets) > 1 else ["Linear"]} for one, names in targets.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": dense,
    }, state


def _written(layer: nn.Module) -> _Written:
    if getattr(layer, "experts", None):
        raise UnsupportedError("stacks of experts are not exported: use save_pretrained")
    if isinstance(layer, qt.AffineLinear):
        return _affine(layer)
    if isinstance(layer, qt.ScaledLinear):
        return _scaled(layer)
    if isinstance(layer, qt.MxLinear):
        return _microscaled(layer)
    raise UnsupportedError(f"compressed-tensors has no form for a {type(layer).__name__}: use save_pretrained")


def _numbers(quantized: str, kind: str, **others: Any) -> dict[str, Any]:
    type, bits = ("float", 8) if quantized == "fp8e4m3" else ("int", int(quantized[1]))
    return {"type": type, "num_bits": bits, "strategy": _STRATEGIES[kind], "symmetric": True, **others}


def _as_matrix(scale: Tensor) -> Tensor:
    """One scale has one axis, and those of channels have two."""
    return scale if scale.dim() == 2 else scale[..., None]


def _refuse_short_groups(layer: PackedLinear, group_size: int | None) -> None:
    if group_size and layer.in_features % group_size:
        raise UnsupportedError(
            f"compressed-tensors has no form for a row of {layer.in_features} in groups of {group_size}: "
            "quantize in groups that divide it, or use save_pretrained"
        )


def _affine(layer: qt.AffineLinear) -> _Written:
    fields = layer.settings()
    quantized, kind, scale = fields["quantized"], fields["kind"], _as_matrix(layer.scale)
    if layer.column_order is not None:
        raise UnsupportedError("compressed-tensors has no form for a column_order: use save_pretrained")
    if quantized == "fp8e5m2" or (quantized != "fp8e4m3" and kind not in ("per_channel", "per_group")):
        raise UnsupportedError(f"compressed-tensors has no form for {quantized} {kind}: use save_pretrained")
    _refuse_short_groups(layer, fields.get("group_size"))
    sizes = {"group_size": fields.get("group_size"), "block_structure": fields.get("block_shape")}
    weights = _numbers(quantized, kind, **sizes, symmetric=layer.zero_point is None and quantized[0] != "u")
    if quantized == "fp8e4m3":
        return {"format": "naive-quantized", "weights": weights}, {
            "weight": layer.packed.planes["weight"],
            "weight_scale": scale,
        }

    bits, packed = weights["num_bits"], as_bytes(layer.packed.planes["weight"])
    tensors = {
        "weight_packed": as_words(flip_signs(packed, bits) if quantized[0] == "s" else packed),
        "weight_scale": scale,
        "weight_shape": torch.tensor([layer.out_features, layer.in_features]),
    }
    if not weights["symmetric"]:
        zero_point = torch.zeros_like(scale) if layer.zero_point is None else _as_matrix(layer.zero_point)
        zero_point = zero_point.int() + (1 << bits - 1) * (quantized[0] == "s")
        if (zero_point >> bits).any():
            raise UnsupportedError(f"compressed-tensors has no form for a zero point beyond the range of {quantized}")
        tensors["weight_zero_point"] = as_words(pack(zero_point.byte().T, bits)).T
    return {"format": "pack-quantized", "weights": weights}, tensors


def _scaled(layer: qt.ScaledLinear) -> _Written:
    fields = layer.settings()
    quantized, blocks = fields["quantized"], fields["weight_kind"] == "per_block"
    _refuse_short_groups(layer, group_size := GROUP if blocks else None)
    how = {"dynamic": fields["dynamic"], "symmetric": fields["mode"] == "symmetric"}
    scheme = {
        "format": "int-quantized" if quantized == "s8" else "float-quantized",
        "weights": _numbers(quantized, fields["weight_kind"], block_structure=[GROUP, GROUP] if blocks else None),
        "input_activations": _numbers(quantized, fields["activation_kind"], group_size=group_size, **how),
    }
    tensors = {"weight": layer.packed.planes["weight"], "weight_scale": _as_matrix(layer.weight_scale)}
    if layer.activation_scale is not None:
        tensors["input_scale"] = layer.activation_scale[None]
    if layer.activation_zero_point is not None:
        tensors["input_zero_point"] = layer.activation_zero_point[None].to(torch.int8)
    return scheme, tensors


def _microscaled(layer: qt.MxLinear) -> _Written:
    _refuse_short_groups(layer, layer.block_size)
    is_bytes = layer.format == "mxfp8"
    weights = {"type": "float", "num_bits": 8 if is_bytes else 4, "group_size": layer.block_size, "symmetric": True}
    weights |= {"strategy": "group" if layer.global_scale is None else "tensor_group"}
    weights |= {"scale_dtype": str(layer.scale.dtype)}
    tensors = {"weight" if is_bytes else "weight_packed": layer.packed.planes["weight"], "weight_scale": layer.scale}
    if layer.global_scale is not None:
        tensors["weight_global_scale"] = 1 / layer.global_scale[None]
    return {"format": f"{layer.format}{'' if is_bytes else '-pack'}-quantized", "weights": weights}, tensors
