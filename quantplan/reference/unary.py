"""The reference for the plans of `quantplan.ops.unary`."""
