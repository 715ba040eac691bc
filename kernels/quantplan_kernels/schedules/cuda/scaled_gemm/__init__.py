"""GEMMs whose two matrices are codes."""
