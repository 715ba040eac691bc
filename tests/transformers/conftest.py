import shutil
from functools import cache

import pytest

from tests.support.language_models import tiny


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """The folder of a tiny Llama with biases, whose head is tied."""
    folder = tmp_path_factory.mktemp("dense")
    tiny(num_hidden_layers=2, tie_word_embeddings=True, attention_bias=True).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Gives the folder of a checkpoint by its name in `WRITERS`. No test may change it."""
    from tests.transformers.schemes import WRITERS

    @cache
    def write(name):
        WRITERS[name](folder := tmp_path_factory.mktemp(name))
        shutil.rmtree(folder / "dense", ignore_errors=True)
        return folder

    return write
