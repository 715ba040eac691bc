"""Linear layers whose weights stay packed, and putting them into a model."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from quantplan.core.names import GgufBlockFormat, GgufFormatLike
from quantplan.core.op import Like
from quantplan.interop.allocation import torch_type
from quantplan.ops.gemm import GgufGemmDescriptor, Nf4GemmDescriptor
from quantplan.ops.gguf import of_blocks
from quantplan.planning.weights import weight_operands
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch import checkpoints
from quantplan.torch.checkpoints import Layout
from quantplan.torch.functions import gguf_gemm, nf4_gemm, nf4_quantize
from quantplan.torch.modules import KeepsBuffers
from quantplan_kernels.formats.weights.format import WeightFormat
from quantplan_kernels.formats.weights.nf4 import Nf4
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS

M = TypeVar("M", bound=nn.Module)


class _PackedLinear(KeepsBuffers):
    """The weight is a buffer, and so is frozen. The bias is a parameter."""

    format: Any
    weight: Tensor
    bias: nn.Parameter | None

    def __init__(
        self, format: WeightFormat, n: int, k: int, bias: bool, device: Any, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.format, self.out_features, self.in_features, self.block_size = layout = Layout(
            format.name, n, k, format.block_size
        )
        for name, operand in weight_operands(format, (n, k), "input").items():
            self.register_buffer(name, torch.zeros(operand.shape, dtype=torch_type(operand.element), device=device))
        self.register_buffer("layout", layout.stored(device))
        zeros = torch.zeros(self.out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    @property
    def _layout(self) -> Layout:
        return Layout(self.format, self.out_features, self.in_features, self.block_size)

    def _holding(self, bias: Tensor | None, **buffers: Tensor) -> Self:
        """A layer that was made on the meta device, with these tensors as its own."""
        state = {"layout": self._layout.stored(), **buffers}
        self.load_state_dict({name: tensor.to(buffers["weight"].device) for name, tensor in state.items()}, assign=True)
        if bias is not None:
            if bias.shape != (self.out_features,):
                raise InvalidProblemError(f"bias: expected shape ({self.out_features},), got {tuple(bias.shape)}")
            trains = bias.requires_grad or not isinstance(bias, nn.Parameter)
            self.bias = nn.Parameter(bias.detach().to(self.weight.device, copy=True), trains)
        return self

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """Refuse, before anything of this layer is written, bytes that would only seem to fit."""
        name = f"{prefix}layout"
        if name in state and (stored := Layout.read(name, state[name])) != self._layout:
            raise InvalidProblemError(f"{prefix}weight: expected {self._layout}, got {stored}")
        if (weight := state.get(f"{prefix}weight")) is not None and weight.dtype != torch.uint8:
            raise InvalidProblemError(f"{prefix}weight: expected packed u8, got {weight.dtype}: load, and then swap")
        super()._load_from_state_dict(state, prefix, *others)

    def extra_repr(self) -> str:
        return f"{self._layout}, bias={self.bias is not None}"


class Nf4Linear(_PackedLinear):
    """`nn.Linear` on NF4 weights. `load_state_dict` also takes the tensors of a bitsandbytes `Linear4bit`."""

    absmax: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        block_size: int = 64,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        desc = Nf4GemmDescriptor.model_validate(_sizes(in_features, out_features) | {"block_size": block_size})
        super().__init__(Nf4(desc.block_size), desc.n, desc.k, bias, device, dtype)

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, block_size: int = 64) -> Self:
        """Encodes the weight on its own device."""
        layer = cls(linear.in_features, linear.out_features, False, block_size=block_size, device="meta")
        codes, absmax = nf4_quantize(linear.weight, block_size=block_size)
        return layer._holding(linear.bias, weight=codes, absmax=absmax).train(linear.training)

    @classmethod
    def from_bitsandbytes(cls, state: Mapping[str, Tensor], prefix: str = "") -> Self:
        """The layer whose tensors in a bitsandbytes checkpoint are `<prefix>weight` and the like."""
        tensors = checkpoints.from_bitsandbytes(state, prefix)
        _, rows, columns, block_size = Layout.read("layout", tensors["layout"])
        return cls(columns, rows, False, block_size=block_size, device="meta")._holding(
            state.get(f"{prefix}bias"), **tensors
        )

    def forward(self, input: Tensor) -> Any:
        n, k = self.out_features, self.in_features
        return nf4_gemm(input, self.weight, self.absmax, self.bias, n=n, k=k, block_size=self.block_size)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        if checkpoints.is_from_bitsandbytes(state, prefix):
            ours = {prefix + name: tensor for name, tensor in checkpoints.from_bitsandbytes(state, prefix).items()}
            state = {name: tensor for name, tensor in state.items() if not name.startswith(f"{prefix}weight.")} | ours
        super()._load_from_state_dict(state, prefix, *others)


class GgufLinear(_PackedLinear):
    """`nn.Linear` on GGUF blocks. `weight` has a row of bytes for each output feature."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        format: GgufFormatLike,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        desc = GgufGemmDescriptor.model_validate(_sizes(in_features, out_features) | {"format": format})
        super().__init__(WEIGHT_FORMATS[desc.format], desc.n, desc.k, bias, device, dtype)

    @classmethod
    def from_blocks(cls, blocks: Any, bias: Tensor | None = None, *, format: GgufFormatLike) -> Self:
        """`blocks` is a matrix of u8: a tensor, which is not copied, or the `data` of a `gguf.GGUFReader`'s tensor."""
        weight = blocks if isinstance(blocks, Tensor) else torch.from_numpy(np.array(blocks))
        if weight.dim() != 2:
            raise InvalidProblemError(
                f"blocks: expected a row for each output feature, got shape {tuple(weight.shape)}"
            )
        rows, columns = of_blocks({"format": format}, Like(tuple(weight.shape), weight.dtype))["shape"]
        return cls(columns, rows, False, format=format, device="meta")._holding(bias, weight=weight)

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, format: GgufFormatLike = "Q8_0") -> Self:
        """Encodes the weight with the `gguf` package, which has no encoder for the K and IQ formats."""
        import gguf

        layer = cls(linear.in_features, linear.out_features, False, format=format, device="meta")
        try:
            kind = gguf.GGMLQuantizationType[GgufBlockFormat(format)]
            blocks = gguf.quantize(linear.weight.detach().float().cpu().numpy(), kind)
        except NotImplementedError:
            raise UnsupportedError(f"format: gguf cannot encode {layer.format}: use from_blocks on a file's") from None
        weight = torch.from_numpy(blocks).to(linear.weight.device)
        return layer._holding(linear.bias, weight=weight).train(linear.training)

    def forward(self, input: Tensor) -> Any:
        return gguf_gemm(input, self.weight, self.bias, format=self.format, n=self.out_features, k=self.in_features)


def _sizes(in_features: int, out_features: int) -> dict[str, Any]:
    return {"element": "f32", "m": 1, "n": out_features, "k": in_features}


def swap_linears(
    model: M, convert: Callable[[nn.Linear], nn.Module] = Nf4Linear.from_linear, *, skip: str | Iterable[str] = ()
) -> M:
    """Replace each `nn.Linear` within `model` by `convert` of it, and return `model`. If one fails, none is replaced.

    `skip` has names such as `"lm_head"`, or patterns such as `"*.gate"`. Subclasses of `nn.Linear` are left alone,
    since their owners may read their weights, as `nn.MultiheadAttention` does.
    """
    if isinstance(model, nn.Linear):
        raise InvalidProblemError("model: expected a module that holds linear layers, got one of them: convert it")
    found = {name: one for name, one in model.named_modules(remove_duplicate=False) if type(one) is nn.Linear}
    chosen = dict(found)
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not (matches := [name for name in found if fnmatchcase(name, pattern)]):
            raise InvalidProblemError(f"skip: expected names of linear layers, and none matches {pattern!r}")
        chosen = {name: one for name, one in chosen.items() if name not in matches}
    converted: dict[nn.Module, nn.Module] = {}
    for name, linear in chosen.items():
        try:
            if linear not in converted:
                converted[linear] = convert(linear)
        except Exception as error:
            error.add_note(f"while converting {name}")
            raise
    for name, linear in chosen.items():
        model.set_submodule(name, converted[linear])
    return model
