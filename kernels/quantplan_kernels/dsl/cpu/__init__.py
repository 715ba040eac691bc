"""The CPU that kernels are built for, and its instructions."""
