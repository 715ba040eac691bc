"""quantplan beside the copy and its peers, all in one run. See `python -m benchmarks --help`."""
