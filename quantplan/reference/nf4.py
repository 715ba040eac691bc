"""The reference for the plans of `quantplan.ops.nf4`."""
