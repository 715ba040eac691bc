"""The numba kernels behind quantplan. Nothing in this package is a public interface.

A kernel is a *job* run by a *schedule*. A job (`jobs/`) joins a formula (`formulas/`) to the number formats of its
operands, and serves both back ends. A schedule (`schedules/`) is a numba function that walks memory.
"""
