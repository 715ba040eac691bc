"""`python -m tests.vllm.unasked MODEL` fails if we change anything unasked, or accept a vLLM that we do not support."""

import sys

import pytest
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.model_executor.models.llama import LlamaForCausalLM

if __name__ == "__main__":
    vllm.ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    before = {*sys.modules}
    config = EngineArgs(model=sys.argv[1], skip_tokenizer_init=True, max_model_len=64).create_engine_config()
    assert "quantplan" in QUANTIZATION_METHODS
    assert not {"numba", "quantplan.torch", "quantplan.vllm.loader"} & (sys.modules.keys() - before)
    assert "numba" not in before
    assert (config.quant_config, config.load_config.load_format, config.model_config.config_format) == (
        None,
        "auto",
        "auto",
    )

    for vllm.__version__ in "0.25.1", "0.37.0rc1":
        with pytest.raises(
            sys.modules["quantplan"].UnsupportedError, match=f"from 0.26 to 0.36, got {vllm.__version__}"
        ):
            EngineArgs(model=sys.argv[1], quantization="quantplan").create_engine_config()
