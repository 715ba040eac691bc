"""Decoders for the packed weights of real checkpoints. Each serves dequantize and the GEMMs, on both back ends.

Nothing here imports numba, so the host can read the formats' sizes.
"""
