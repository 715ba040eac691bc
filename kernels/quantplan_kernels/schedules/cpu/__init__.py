"""The CPU's schedules. A kernel does a range of work items, which the host shares out among threads."""
