"""Gated activations and their gradients."""

__all__: list[str] = []
