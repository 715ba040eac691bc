"""NF4, as bitsandbytes stores it."""

__all__: list[str] = []
