"""A whole model in vLLM, beside its dense kernels, Marlin and Machete."""
