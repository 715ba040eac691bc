"""vLLM's plug-in, for `vllm serve MODEL --quantization quantplan`. vLLM calls `register` in each of its processes.

Until a user asks for us, only this module, `engine` and `config` are imported.
"""

__all__ = ["register"]


def register() -> None:
    """Make `quantplan` one of vLLM's methods of quantization. It may be called again."""
    from quantplan.vllm import engine

    engine.install()
