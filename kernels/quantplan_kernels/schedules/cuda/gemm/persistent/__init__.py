"""The persistent GEMM: one CTA on each SM, whose warps each have one job, and which works through tile after tile.

Weights are the tensor cores' rows and tokens their columns. `activations.py` and `weights.py` fill rings of stages,
`kernel.py` decodes and multiplies, and `stream_k.py` shares out the work. Hopper does it with `wgmma` and TMA, and
other cards with `mma.sync` and `cp.async`.
"""
