"""Models for the tests: tiny ones with random weights, and real ones where they can be had."""

import pytest

from predictor.encoders import load_encoder
from predictor.errors import PredictorError

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 300}


@pytest.fixture(scope="session")
def embed():
    for module in ("peft", "sentence_transformers"):
        pytest.importorskip(module, reason="needs the embed extra")


@pytest.fixture(scope="session")
def pretrained(embed):
    def load(name):
        try:
            return load_encoder(name)
        except PredictorError as error:
            if "could not be downloaded" not in str(error):
                raise
            pytest.skip(str(error))

    return load


@pytest.fixture(scope="session")
def tiny_models(embed, tmp_path_factory):
    """Folders of plain Hugging Face models, by architecture."""
    import torch
    import transformers as hf

    torch.manual_seed(0)
    models = {
        "bert": hf.BertModel(hf.BertConfig(**TINY, intermediate_size=64)),
        "gpt2": hf.GPT2LMHeadModel(hf.GPT2Config(**TINY)),
        "qwen2": hf.Qwen2ForCausalLM(
            hf.Qwen2Config(**TINY, intermediate_size=64, num_key_value_heads=1)
        ).bfloat16(),
    }
    folders = {name: tmp_path_factory.mktemp(name) for name in models}
    for name, model in models.items():
        model.save_pretrained(folders[name])
        byte_tokenizer().save_pretrained(folders[name])
    return folders


def byte_tokenizer():
    """Like a code model's, it has no token for padding."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=alphabet[0])
