"""The op families, a module each: descriptors, Args, plans, and the definition of each op."""
