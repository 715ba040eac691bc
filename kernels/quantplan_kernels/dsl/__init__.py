"""The language that kernels are written in: `Lanes`, tracing, memory, and each back end's own instructions."""
