"""The arithmetic of every op, with no word of memory or threads."""
