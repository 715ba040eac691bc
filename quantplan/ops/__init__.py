"""The op families, a module each: descriptors, Args and plans."""
