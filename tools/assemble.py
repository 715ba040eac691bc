"""Assemble the GEMMs and `Gptq` for several architectures, and hold them to each one's limits. It takes no GPU.

    python -m tools.assemble              sm_80, sm_86, sm_89, sm_100 and sm_120: a few minutes on two cores
    python -m tools.assemble sm_90        only those named

The plans are the catalogue's, and those that `select` gives for the same weights at the sizes of real models. Every one
of their launches is held to the architecture's shared memory. A sample is compiled and assembled: it has each schedule
with each of its jobs, variants and values of its options, and with its greatest need of shared memory.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Hashable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import quantplan as qp
from quantplan.core.catalogue import entries
from quantplan.core.selection import sm_number
from quantplan.runtime.launch import Launch, launches_in
from quantplan.runtime.threads import thread_count
from quantplan_kernels.compile.cuda import compile_ptx
from quantplan_kernels.compile.toolchain import toolchain

# For one CTA, from NVIDIA's `cuda::arch_traits`. `select` has a table of its own, which this one checks.
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}
REGISTERS = 2**16
DRAWS = 3000
TOKENS = 1, 2, 3, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 8192
FEATURES = 256, 768, 1536, 2048, 4096, 5120, 8192, 14336, 28672, 53248, 152064
EXPERTS = (8, 2), (64, 6), (256, 8), (4096, 16)  # and `top_k`
_MANY_VALUES = "format", "tables", "gate"  # options of which any one value stands for the rest


class Kernel(NamedTuple):
    launch: Launch
    sku: qp.KernelSku
    desc: Any
    preference: qp.PlanPreference

    def source(self, architecture: str) -> str:
        """Return the call of `select` that gives its plan."""
        desc, preference = (one.model_dump(mode="json", exclude_defaults=True) for one in (self.desc, self.preference))
        fields = {name: value for name, value in desc.items() if name not in ("type", "version")}
        arguments = f"qp.{type(self.desc).__name__}(**{fields}), qp.PlanPreference(**{preference})"
        return f"qp.select({arguments}, device={architecture!r})"


class Usage(NamedTuple):
    registers: int  # of a thread
    static_bytes: int  # of shared memory
    spilled_bytes: int


def plans(architecture: str) -> Iterator[qp.Plan]:
    """Every format is listed in bf16. Other types change a kernel alike for all, so one op of each kind has those."""
    listed = entries(architecture, element="bf16", category="gemm") + entries(architecture, "gptq", "f32")
    for element in "f16", "f32":
        listed += entries(architecture, "nf4_gemm", element) + entries(architecture, "scaled_gemm", element)
    yield from (entry.plan(architecture) for entry in listed)
    random, gemms = Random(0), [entry.desc for entry in listed if entry.sku.category == "gemm"]
    for desc in random.choices(gemms, k=DRAWS):
        sizes = {"m": random.choice(TOKENS), "n": random.choice(FEATURES), "k": random.choice(FEATURES[:-1])}
        if desc.experts:
            experts, top_k = random.choice(EXPERTS)
            sizes |= {"experts": experts, "top_k": top_k, "n": random.choice(FEATURES[:5])}
        yield qp.select(desc.model_copy(update=sizes), device=architecture)


def kernels_of(plan: qp.Plan) -> Iterator[Kernel]:
    return (Kernel(one, plan.sku, plan.descriptor, plan.preference) for one in launches_in(plan._program.launches))


def traits(kernel: Kernel) -> set[Hashable]:
    recipe, sku = kernel.launch.recipe, kernel.sku
    own = [
        ("variant", sku.variant),
        ("arch", sku.arch),
        ("job", recipe.job),
        *recipe.job_options,
        *recipe.schedule_options,
    ]
    return {(recipe.schedule, name, bool(value) if name in _MANY_VALUES else value) for name, value in own}


def sample(kernels: list[Kernel]) -> list[Kernel]:
    """Return few kernels that have every trait. Of those that would add as many, one in a new format goes first."""
    by_need = sorted(kernels, key=lambda one: one.launch.shared_bytes)
    chosen = [*{one.launch.recipe.schedule: one for one in by_need}.values()]
    left = [(one, traits(one)) for one in {(one.launch.recipe, one.sku.id): one for one in by_need}.values()]
    while True:
        seen, formats = set().union(*map(traits, chosen)), {format_of(one) for one in chosen}
        if not (left := [(one, new) for one, own in left if (new := own - seen)]):
            return chosen
        chosen.append(max(left, key=lambda pair: (len(pair[1]), format_of(pair[0]) not in formats))[0])


def format_of(kernel: Kernel) -> object:
    return dict(kernel.launch.recipe.job_options).get("format")


def assemble(kernel: Kernel, architecture: str) -> Usage:
    """Unlike `link`, this reads what the kernel uses, and takes PTX for sm_90a on no other card."""
    text = compile_ptx(kernel.launch.recipe, kernel.launch.layout, sm_number(kernel.sku.arch), "kernel")
    target = "sm_90a" if architecture == "sm_90" and ".target sm_90a" in text else architecture
    with TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(text)
        command = [str(toolchain().ptxas), "--verbose", "-arch", target, "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode or not (registers := re.search(r"Used (\d+) registers", done.stderr)):
        raise RuntimeError(done.stderr)
    static, spilled = (
        sum(map(int, re.findall(rf"(\d+) bytes {one}", done.stderr))) for one in ("smem", "spill stores")
    )
    return Usage(int(registers[1]), static, spilled)


def breaches(launch: Launch, usage: Usage, architecture: str) -> Iterator[str]:
    static, dynamic, limit = usage.static_bytes, launch.shared_bytes, 1024 * SHARED_KIB[architecture]
    if static + dynamic > limit:
        yield f"{static} + {dynamic} bytes of shared memory are more than {limit}"
    if usage.registers * (threads := launch.threads or launch.recipe.threads) > REGISTERS:
        yield f"{threads} threads of {usage.registers} registers are too many"


def check(architecture: str) -> bool:
    kernels = [kernel for plan in plans(architecture) for kernel in kernels_of(plan)]
    chosen, faults, usages = sample(kernels), list[tuple[Kernel, str]](), dict[str, list[Usage]]()
    for kernel in chosen:
        try:
            usage = assemble(kernel, architecture)
        except Exception as error:  # the compilers' errors have many types
            faults.append((kernel, f"{type(error).__name__}: {error}"))
            continue
        usages.setdefault(kernel.launch.recipe.schedule, []).append(usage)
        faults += [(kernel, one) for one in breaches(kernel.launch, usage, architecture)]
    lines = [f"{architecture}: {len(kernels)} launches, of which {len(chosen)} were compiled"]
    for schedule, own in sorted(usages.items()):
        _, static, spilled = map(max, zip(*own, strict=True))
        launched = [one for one in kernels if one.launch.recipe.schedule == schedule]
        faults += [(one, why) for one in launched for why in breaches(one.launch, Usage(0, static, 0), architecture)]
        dynamic = max(one.launch.shared_bytes for one in launched)
        lines += [f"  {schedule}: {len(own)} assembled; at most {static} + {dynamic} bytes shared, {spilled} spilled"]
    for (schedule, why), kernel in {(one.launch.recipe.schedule, why): one for one, why in faults}.items():
        lines += [f"  FAILED {schedule}: {why}\n    {kernel.source(architecture)}"]
    print(*lines, sep="\n", flush=True)
    return not faults


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", help=", ".join(SHARED_KIB))
    names = parser.parse_args().names or [name for name in SHARED_KIB if name != "sm_90"]
    if unknown := set(names) - set(SHARED_KIB):
        parser.error(f"there are no limits for {', '.join(unknown)}")
    with ProcessPoolExecutor(min(len(names), thread_count())) as pool:
        return all([*pool.map(check, names)])


if __name__ == "__main__":
    sys.exit(not main())
