"""Tiny language models with random weights."""

import hashlib

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TOKENS = torch.tensor([[3, 141, 59, 26, 53, 58]])
SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny(model_type="llama", dtype=torch.float32, **fields):
    """Its norms and biases are random too, so that a misplaced one shows."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | fields))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    return model.to(dtype).eval()


def bytewise_tokenizer():
    bytewise = Tokenizer(models.BPE({one: n for n, one in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel()
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=bytewise, model_input_names=names, eos_token="#", pad_token="!")


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.cpu()


def fingerprint(weight):
    """Of its values in f16, where -0 counts as 0."""
    return hashlib.sha256((weight.detach().cpu().half() + 0).contiguous().numpy()).hexdigest()[:16]
