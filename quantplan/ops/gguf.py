"""Decoding GGUF weights."""

__all__: list[str] = []
