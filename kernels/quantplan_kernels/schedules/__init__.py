"""The numba functions that walk memory, for each back end."""
