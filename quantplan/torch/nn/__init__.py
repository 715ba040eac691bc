"""The modules that hold packed weights, and putting them into a model."""
