"""GGUF files as checkpoints: their tensors, their metadata, and a record for each architecture."""
