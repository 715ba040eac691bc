"""Reading and writing quantized checkpoints, for any engine. It knows torch, but neither transformers nor vLLM.

A module here for each scheme has its config, its reader and any writer. `folder` and `gguf.files` open whole models.
"""
