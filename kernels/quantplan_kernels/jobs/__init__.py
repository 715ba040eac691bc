"""Formulas joined to operands: what a schedule runs."""
