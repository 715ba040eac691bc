"""The GEMM schedules. None of them names a weight format."""
