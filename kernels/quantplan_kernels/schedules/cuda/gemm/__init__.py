"""The GEMM schedules. None of them names a weight format.

`pipeline.py` is the warp-specialised shell, `tile_scheduler.py` deals out tiles with stream-K, `mainloops/` fetch and
multiply, and `epilogue.py` stores the tensor cores' fragments. `configs.py` has the sizes that the host needs too.

A schedule's options `threads` and `registers` are its launch bounds, which the compiler applies. A *word* is 32 bits.
"""
