"""What the warps of a tensor-core GEMM do between taking a tile and having its accumulators."""
