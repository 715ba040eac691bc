"""How numbers and packed weights are stored."""
