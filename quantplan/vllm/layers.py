"""A model's layers while it loads: each has `Destination`s in place of its weights, until it is finished."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding

from quantplan.checkpoints.stored import blaming
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch import PackedExperts
from quantplan.torch.weights.decoded import Decoded
from quantplan.vllm import experts
from quantplan.vllm.engine import set_method
from quantplan.vllm.linear import PackedLinearMethod, fused_from
from quantplan.vllm.options import Options
from quantplan.vllm.tracing import Destination, Shard

_ROUTER = re.compile(r"\.(gate|shared_expert_gate)$|\.router(\.|$)")


class Pending(ABC):
    """One layer, or several that are tied and so share their parameters."""

    def __init__(self, layers: dict[str, Any], parameters: list[str], options: Options, device: Any) -> None:
        self.layers, self.options = layers, options
        self.name, self.layer = next(iter(layers.items()))
        self.shards, self._attributes = dict[str, Shard](), dict[str, dict[str, Any]]()
        for name in parameters:
            parameter = getattr(self.layer, name)
            shard = self.shards[name] = Shard(self.name, parameter.detach().to("meta"), device)
            self._attributes[name] = {**vars(parameter)}
            self._set(name, Destination(shard, shard.like))

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The names by which `skip` and `include` know it."""

    @property
    @abstractmethod
    def is_quantized(self) -> bool:
        """Whether the options have any of its floats quantized."""

    @property
    def is_finished(self) -> bool:
        return all(shard.is_closed for shard in self.shards.values())

    @property
    def is_loaded(self) -> bool:
        return all(bool(shard.loaded.all()) for shard in self.shards.values())

    def finish(self) -> None:
        """Give the layer its packed weights, or else floats and vLLM's own method."""
        with blaming(self.name):
            if not self.is_loaded:
                raise InvalidProblemError("expected all of its weights in the checkpoint, got only some or none")
            if not self._pack():
                for name, shard in self.shards.items():
                    self._set(name, shard.dense())
                self._leave_dense()
        self._close()

    @abstractmethod
    def _pack(self) -> bool:
        """Return whether anything is packed."""

    @abstractmethod
    def _leave_dense(self) -> None: ...

    def _close(self) -> None:
        for shard in self.shards.values():
            shard.close()

    def _set(self, name: str, tensor: Any) -> None:
        parameter = nn.Parameter(tensor, requires_grad=False)
        vars(parameter).update(self._attributes[name])
        for layer in self.layers.values():
            setattr(layer, name, parameter)


class PendingLinear(Pending):
    def __init__(self, layers: dict[str, Any], fused: dict[str, list[str]], options: Options, device: Any) -> None:
        """`fused` has the names of the parts of each kind of fused layer."""
        super().__init__(layers, ["weight"], options, device)
        self.shard, self._is_table = self.shards["weight"], isinstance(self.layer, VocabParallelEmbedding)
        path, _, own = self.name.rpartition(".")
        sizes = [self.layer.num_org_embeddings_per_partition] if self._is_table else self.layer.output_partition_sizes
        parts = [f"{path}.{part}" for part in fused.get(own, ())]
        aliases = [[part, self.name] for part in parts] if len(parts) == len(sizes) else [[*layers]] * len(sizes)
        self._parts = {
            range(*ends): names for ends, names in zip(pairwise([0, *accumulate(sizes)]), aliases, strict=True)
        }

    @property
    def names(self) -> list[str]:
        return [name for names in self._parts.values() for name in names]

    @property
    def is_quantized(self) -> bool:
        return bool(self._quantized_rows())

    def _quantized_rows(self) -> list[range]:
        usually = not (self._is_table or _ROUTER.search(self.name))
        return [rows for rows, names in self._parts.items() if self.options.packs(names, usually)]

    def _pack(self) -> bool:
        self._refuse_misfits()
        if (fused := fused_from(self.shard, {rows: self.options.encoder() for rows in self._quantized_rows()})) is None:
            return False
        for name, layer in self.layers.items():
            del layer.weight
            layer.fused, layer.weight = fused, Decoded(self.shard.like, self.shard.device, fused.dequantize, name)
            set_method(layer, PackedLinearMethod())
        return True

    def _refuse_misfits(self) -> None:
        """vLLM takes what it needs of a weight that is too large, and passes over a bias that the config lacks."""
        layer, origins = self.layer, self.shard.origins
        n, k = (layer.num_embeddings, layer.embedding_dim) if self._is_table else (layer.output_size, layer.input_size)
        shapes = sorted(origin.shape for origin in origins)
        rows = [shape[0] for shape in shapes]
        if any(shape[1] != k for shape in shapes) or (max(rows, default=0) if self._is_table else sum(rows)) > n:
            raise InvalidProblemError(f"expected weights of the config's shape {n, k} in all, got {shapes}")
        if any(origin.has_bias for origin in origins) and all(
            getattr(one, "bias", None) is None for one in self.layers.values()
        ):
            raise InvalidProblemError("expected no bias, as in the config, got one")

    def _leave_dense(self) -> None:
        if not self._is_table:
            set_method(self.layer, UnquantizedLinearMethod())


class PendingExperts(Pending):
    def __init__(self, layers: dict[str, Any], options: Options, device: Any) -> None:
        super().__init__(layers, ["w13_weight", "w2_weight"], options, device)

    @property
    def names(self) -> list[str]:
        return [self.name]

    @property
    def is_quantized(self) -> bool:
        return self.options.packs(self.names, usually=True)

    def hold(self, packed: PackedExperts) -> None:
        for name in [
            name for name, _ in self.layer.named_parameters(recurse=False) if name.startswith(("w13_", "w2_"))
        ]:
            delattr(self.layer, name)
        self.layer.packed_experts = packed.requires_grad_(False)
        self._close()

    def _pack(self) -> bool:
        if self.is_quantized:
            gate_up, down = (shard.dense() for shard in self.shards.values())
            self.hold(experts.from_floats(self.layer, gate_up, down, self.options.encoder()))
        return self.is_quantized

    def _leave_dense(self) -> None:
        set_method(self.layer, UnquantizedFusedMoEMethod(self.layer.moe_config))


def pending_layers(model: nn.Module, options: Options, device: Any) -> Iterator[Pending]:
    """Take over each layer that has one of our methods, and each embedding and head."""
    tied: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, layer in [*model.named_modules()]:
        method = getattr(layer, "quant_method", None)
        if isinstance(method, experts.PackedMoEMethod) and hasattr(layer, "w2_weight"):
            yield PendingExperts({name.removesuffix(".routed_experts"): layer}, options, device)
        elif isinstance(method, PackedLinearMethod | UnquantizedEmbeddingMethod):
            tied[id(layer.weight)][name] = layer
    fused = getattr(model, "packed_modules_mapping", {})
    yield from (PendingLinear(layers, fused, options, device) for layers in tied.values())
