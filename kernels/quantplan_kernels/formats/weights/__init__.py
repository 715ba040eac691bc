"""The weight formats. Each is one object, which serves dequantize and every GEMM on both back ends.

Nothing here imports numba, so the host reads the same objects.
"""
