"""How GGUF's encoders choose a block's scales and codes.

A lane works on one *sub-block*: the 16 or 32 weights under one scale. On a GPU a lane is a thread. Every sum is taken
in a fixed order, so both back ends make the same choices.
"""
