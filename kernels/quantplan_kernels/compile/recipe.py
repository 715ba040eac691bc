"""A kernel named in plain data, so that the host can key, cache and load it without importing numba."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

Options: TypeAlias = tuple[tuple[str, str | int | None], ...]
ArgumentNames: TypeAlias = tuple[
    tuple[str, tuple[str, ...]], ...
]  # each argument's name, and the names of its words if many


class Recipe(NamedTuple):
    job: str  # `module.function` in `jobs/`
    job_options: Options
    schedule: str  # a module in the back end's folder of `schedules/`
    schedule_options: Options

    @classmethod
    def of(cls, job: str, job_options: dict[str, Any], schedule: str, schedule_options: dict[str, Any]) -> "Recipe":
        return cls(job, tuple(job_options.items()), schedule, tuple(schedule_options.items()))

    @property
    def threads(self) -> int:
        """Threads in a CTA, which every GPU schedule takes as an option."""
        return int(dict(self.schedule_options)["threads"] or 0)

    @property
    def registers(self) -> int:
        """For each thread, where a schedule limits them."""
        return int(dict(self.schedule_options).get("registers") or 0)

    def build(self, backend: str) -> Callable[..., None]:
        """The Python function for numba to compile."""
        module, _, function = self.job.rpartition(".")
        job = getattr(import_module(f"quantplan_kernels.jobs.{module}"), function)(**dict(self.job_options))
        schedule = import_module(f"quantplan_kernels.schedules.{backend}.{self.schedule}").schedule
        kernel: Callable[..., None] = schedule(job, **dict(self.schedule_options))
        return kernel
