"""compressed-tensors, which llm-compressor writes and vLLM reads."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from quantplan.checkpoints.compressed_tensors.reader import read_compressed_tensors as read_compressed_tensors
from quantplan.checkpoints.compressed_tensors.reader import read_layer
from quantplan.checkpoints.repository import Repository
from quantplan.checkpoints.scheme import Scheme, expect, matches
from quantplan.checkpoints.stored import Stored
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch import PackedLinear


class _Group(BaseModel, extra="allow"):
    """Its other keys are checked when a layer is read by them."""

    targets: list[str]
    format: str | None = None


class CompressedTensors(Scheme):
    method = "compressed-tensors"
    harmless = """
        global_compression_ratio quantization_config quantization_status run_compressed use_optimized_inference version
    """
    config_groups: dict[str, _Group] = {}  # noqa: RUF012
    format: str | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def model_post_init(self, context: Any) -> None:
        expect("sparsity_config.format", (self.sparsity_config or {}).get("format", "dense"), "dense")
        if self.transform_config:
            raise UnsupportedError("transform_config: expected none, as layers do not rotate their inputs")

    @classmethod
    def find(cls, config: Mapping[str, Any], repository: Repository) -> Mapping[str, Any] | None:
        """Its early versions wrote a `compression_config`, and some nested the groups in a `quantization_config`."""
        own = config["quantization_config"]
        found = own if "quant_method" in own else config.get("compression_config")
        if not isinstance(found, dict) or not isinstance(nested := found.get("quantization_config") or {}, dict):
            return None
        return {**found, **nested, "quant_method": cls.method}

    def layer(self, stored: Stored, name: str) -> PackedLinear:
        return read_layer(stored, self._scheme(stored.prefix, name))

    def _scheme(self, prefix: str, name: str) -> dict[str, Any]:
        """A layer's own name counts before a pattern, and that before a class."""
        groups = {target: group for group in self.config_groups.values() for target in group.targets}
        names, patterns = (prefix[:-1], name), sorted(one for one in groups if one.startswith("re:"))
        matched = [one for one in patterns if any(matches(one[3:], each) for each in names)]
        classes = ["Embedding"] * ("embed" in name.rpartition(".")[2]) + ["Linear"]
        if not (group := next(filter(None, map(groups.get, (*names, *matched, *classes))), None)):
            raise InvalidProblemError(f"{name}: expected floats, as it is no target of config_groups")
        return group.model_dump() | {"format": group.format or self.format}
