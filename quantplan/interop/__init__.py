"""Other libraries' dtypes, devices, arrays and streams."""
