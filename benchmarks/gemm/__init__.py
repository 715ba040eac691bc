"""GEMMs on packed weights, beside the dense GEMM and their peers."""
