"""The CPU that kernels are built for, known without importing numba."""

import os
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding

ENTRY = "quantplan_kernel"


class Cpu(NamedTuple):
    triple: str
    name: str
    features: str


@cache
def host_cpu() -> Cpu:
    """This machine's, unless numba's `NUMBA_CPU_NAME` names a model, which then has only `NUMBA_CPU_FEATURES` added."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    name = os.environ.get("NUMBA_CPU_NAME")
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if name else binding.get_host_cpu_features().flatten())
    return Cpu(binding.get_process_triple(), name or binding.get_host_cpu_name(), features)


def cpu_has(*features: str) -> bool:
    """Whether the CPU has any of them."""
    return not set(host_cpu().features.split(",")).isdisjoint(f"+{feature}" for feature in features)


def has_vnni() -> bool:
    """Whether one instruction sums four products of bytes."""
    return cpu_has("avx512vnni", "avxvnni")


def target_machine() -> Any:
    cpu = host_cpu()
    target = binding.Target.from_triple(cpu.triple)
    return target.create_target_machine(cpu.name, cpu.features, opt=3, reloc="pic", codemodel="small", jit=True)
