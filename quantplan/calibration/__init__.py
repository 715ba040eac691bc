"""Choosing a weight's codes from the inputs that its layer meets. It knows torch, but no engine."""
