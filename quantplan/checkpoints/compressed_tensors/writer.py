"""Writing layers as compressed-tensors."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

import quantplan.torch as qt
from quantplan.checkpoints.compressed_tensors.reader import ACTIVATION_KINDS, WEIGHT_KINDS
from quantplan.checkpoints.compressed_tensors.siblings import siblings
from quantplan.checkpoints.integers import as_bytes, as_words, flip_signs, pack
from quantplan.runtime.errors import UnsupportedError
from quantplan.torch.nn.linear import PackedLinear
from quantplan_kernels.jobs.gemm import GROUP

_Written: TypeAlias = tuple[dict[str, Any], dict[str, Tensor]]  # a layer's scheme, and its tensors
_STRATEGIES = {kind: strategy for strategy, kind in (ACTIVATION_KINDS | WEIGHT_KINDS).items()}


class Writer:
    """It is told of each of a model's projections, and then gives the config. A layer may have several names."""

    def __init__(self) -> None:
        self._schemes: dict[str, str | None] = {}  # of each linear layer, as JSON
        self._names: dict[str, Sequence[str]] = {}
        self._global_scales: dict[str, float] = {}
        self._heads: list[str] = []
        self._experts: dict[str | None, list[str]] = defaultdict(list)  # the modules that have each scheme
        self._first_groups: list[dict[str, Any]] = []

    def linear(self, names: Sequence[str], layer: PackedLinear, is_head: bool = False) -> dict[str, Tensor]:
        """Return the layer's tensors, under its first name."""
        self._schemes[names[0]], state = _state(names[0], layer)
        self._names[names[0]] = names
        self._heads += names if is_head else ()
        if (scale := layer.packed.planes.get("global_scale")) is not None:
            self._global_scales[names[0]] = float(scale)
        return state

    def dense(self, names: Sequence[str]) -> None:
        self._schemes[names[0]], self._names[names[0]] = None, names

    def experts(self, name: str, module: qt.PackedExperts, part_names: Mapping[str, str]) -> dict[str, Tensor]:
        """Return the tensors of a layer for each part of each expert."""
        schemes, state = set(), dict[str, Tensor]()
        for number in range(module.num_experts or 0):
            parts = _parts_of(module, number)
            for part, layer in parts.items():
                scheme, own = _state(f"{name}.{number}.{part_names[part]}", layer)
                schemes.add(scheme)
                state |= {key: one.clone() for key, one in own.items()}  # safetensors takes no shared memory
            scales = {part: one.packed.planes.get("global_scale") for part, one in parts.items() if part != "down"}
            _refuse_own_scales({f"{number}.{part}": float(one) for part, one in scales.items() if one is not None})
        if len(schemes) > 1:
            raise UnsupportedError("expected gate, up and down in one format, as vLLM needs: use save_pretrained")
        _refuse_for_experts(json.loads(scheme := schemes.pop()))
        self._experts[scheme].append(name)
        return state

    def dense_experts(self, name: str) -> None:
        self._experts[None].append(name)

    def fit_experts_to_transformers(self, advice: str) -> None:
        """It decodes all experts under the first group that names any, and only FP8's lets dense ones through."""
        schemes = [json.loads(one) for one in self._experts if one]
        if not schemes and None in self._experts:
            fp8 = {"format": "naive-quantized", "weights": _numbers("fp8e4m3", "per_channel")}
            self._first_groups = [fp8 | {"targets": ["re:no experts are quantized$"]}]
        if not schemes:
            return
        name, weights = next(names[0] for one, names in self._experts.items() if one), schemes[0]["weights"]
        is_fp8 = (weights["type"], weights["num_bits"]) == ("float", 8) and weights["strategy"] in ("tensor", "channel")
        if not is_fp8 and not (schemes[0]["format"] == "pack-quantized" and weights["symmetric"]):
            raise UnsupportedError(
                f'{name}: expected experts in w4a16 with mode="symmetric", w8a16, or fp8 by row or tensor, '
                f"as transformers reads no others, {advice}"
            )
        if len(schemes) > 1 or (None in self._experts and not is_fp8):
            raise UnsupportedError(f"{name}: expected every layer's experts alike, as transformers needs, {advice}")

    def config(self) -> dict[str, Any]:
        """Return the `quantization_config`."""
        for group in siblings(self._schemes):
            if len({self._schemes[name] for name in group}) > 1:
                raise UnsupportedError(
                    f"{' and '.join(group)}: expected one format, as vLLM joins them: use save_pretrained"
                )
            _refuse_own_scales({name: self._global_scales[name] for name in group if name in self._global_scales})
        linears: dict[str | None, list[str]] = defaultdict(list)
        for name, scheme in self._schemes.items():
            linears[scheme] += self._names[name]
        experts = {scheme: [_pattern_for(names)] for scheme, names in self._experts.items()}
        ignore = [*linears.pop(None, ()), *experts.pop(None, ())]
        if len(linears) == 1:  # to vLLM a head is no `Linear`
            linears = {scheme: ["Linear", *self._heads] for scheme in linears}
        groups = [json.loads(f"{one}") | {"targets": names} for one, names in (*experts.items(), *linears.items())]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": one for number, one in enumerate([*self._first_groups, *groups])},
            "ignore": ignore,
        }


def renames_weight(layer: PackedLinear) -> bool:
    """Tell whether its codes are written as `weight_packed`, so that a reader's layer has no `weight`."""
    if isinstance(layer, qt.AffineLinear):
        return not layer.packed.planes["weight"].is_floating_point()
    return isinstance(layer, qt.MxLinear) and layer.format != "mxfp8"


def _state(name: str, layer: PackedLinear) -> tuple[str, dict[str, Tensor]]:
    scheme, tensors = _written(layer)
    tensors |= {} if layer.bias is None else {"bias": layer.bias}
    return json.dumps(scheme), {f"{name}.{end}": one.detach().cpu().contiguous() for end, one in tensors.items()}


def _refuse_own_scales(global_scales: Mapping[str, float]) -> None:
    if len({*global_scales.values()}) > 1:
        raise UnsupportedError(
            f"{' and '.join(global_scales)}: expected one global_scale, as vLLM joins them under the largest: "
            "quantize with a QuantplanConfig, or give from_linear the same one for each"
        )


def _refuse_for_experts(scheme: Mapping[str, Any]) -> None:
    """vLLM has fewer kernels for experts than for linear layers."""
    weights, inputs = scheme["weights"], scheme.get("input_activations")
    if scheme["format"] == "naive-quantized":
        raise UnsupportedError('vLLM has no FP8 experts whose activations are floats: use "fp8", or save_pretrained')
    served = {("channel", "token")} | (
        {("tensor", "tensor"), ("block", "group")} if weights["type"] == "float" else set()
    )
    if inputs and not (inputs["symmetric"] and (weights["strategy"], inputs["strategy"]) in served):
        raise UnsupportedError(
            "expected experts with a scale for each row and a symmetric one for each token, or in FP8 by block or "
            "with one of each, as vLLM needs: use save_pretrained"
        )


def _parts_of(module: qt.PackedExperts, number: int) -> dict[str, PackedLinear]:
    parts = {}
    for part, stack in module.named_children():
        if not isinstance(stack, PackedLinear) or stack.bias is not None or module.settings().get("gate") == "even":
            raise UnsupportedError("expected experts that are packed alike, with no bias: use save_pretrained")
        parts[part] = stack.expert(number)
    if both := parts.pop("gate_up", None):
        half = both.out_features // 2
        halves = [both.from_packed(both.packed.rows(start, start + half)) for start in (0, half)]
        parts["gate"], parts["up"] = halves[:: -1 if module.settings()["gate"] == "second" else 1]
    return parts


def _pattern_for(names: Sequence[str]) -> str:
    """It goes by the numbers of these modules' layers, since engines differ in the names around those."""
    numbers = sorted({int(number) for name in names for number in re.findall(r"\.(\d+)\.", name)[-1:]})
    return rf"re:.*\.({'|'.join(map(str, numbers))})\.(\w+\.)*experts\.\d+\..*"


def _written(layer: nn.Module) -> _Written:
    if getattr(layer, "experts", None):
        raise UnsupportedError("expected a stack only within a PackedExperts: use save_pretrained")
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
