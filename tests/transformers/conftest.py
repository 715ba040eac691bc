import pytest

from tests.support.language_models import tiny


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """The folder of a tiny Llama with biases, whose head is tied."""
    folder = tmp_path_factory.mktemp("dense")
    tiny(num_hidden_layers=2, tie_word_embeddings=True, attention_bias=True).save_pretrained(folder)
    return folder
