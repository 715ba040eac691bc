"""The layers that vLLM joins into one GEMM. They must be packed alike, and in NVFP4 they must share a global scale."""

from collections.abc import Iterable

_JOINED = (  # from the `packed_modules_mapping` of its models
    "q_proj k_proj v_proj",
    "gate_proj up_proj",
    "w1 w3",
    "wq wk wv",
    "query key value",
    "q_a_proj kv_a_proj_with_mqa",
    "in_proj_qkv in_proj_z",
    "in_proj_b in_proj_a",
    "key_proj value_proj",
    "wq_a wkv",
)
_FAMILIES = {name: family for family in _JOINED for name in family.split()}


def siblings(names: Iterable[str]) -> list[list[str]]:
    """Return the groups of two or more that are joined, among these names of layers."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in names:
        owner, _, end = name.rpartition(".")
        if end in _FAMILIES:
            groups.setdefault((owner, _FAMILIES[end]), []).append(name)
    return [group for group in groups.values() if len(group) > 1]
