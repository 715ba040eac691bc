"""Choosing a GEMM's kernel and its tile shape, by models of their time and within what has been promised."""
