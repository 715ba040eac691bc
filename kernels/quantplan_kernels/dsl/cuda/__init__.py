"""PTX on `Lanes`."""
