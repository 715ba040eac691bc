"""How a call reaches its kernel: through the ops of `torch.library`, or directly when nothing is watching."""
