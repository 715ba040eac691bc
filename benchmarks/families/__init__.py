"""The cases, a module for each family of ops, with `gpu_cases()` and `cpu_cases()`."""
