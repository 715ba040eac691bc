"""Holding kernels to their guarantees, against `quantplan.reference`. The tests and `quantplan verify` share this."""
