"""Elementwise functions and their gradients."""

__all__: list[str] = []
