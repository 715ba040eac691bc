"""GGUF encoding beside llama.cpp: the error of each format, and the files that each tool makes of a model."""
