"""Untrained local models that replace the downloaded ones under `--tiny`."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from unittest import mock

import numpy as np
import torch
import transformers
from harness import create_temporary_directory
from tiny_data import generate_text
from tokenizers import ByteLevelBPETokenizer

from leakmeter.models.language.auxiliary import DEFAULT_AUXILIARY_MODELS

END_TOKEN, MASK_TOKEN = "<|end|>", "<|mask|>"
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


@cache
def train_tokenizer() -> transformers.PreTrainedTokenizerFast:
    backend = ByteLevelBPETokenizer()
    corpus = [generate_text(np.random.default_rng(0), 2000)]
    special_tokens = [END_TOKEN, MASK_TOKEN]
    backend.train_from_iterator(corpus, 400, special_tokens=special_tokens, show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token=END_TOKEN, pad_token=END_TOKEN,
        mask_token=MASK_TOKEN, chat_template=CHAT_TEMPLATE,
    )  # fmt: skip


def save_pretrained(*parts) -> str:
    directory = create_temporary_directory()
    for part in parts:
        part.save_pretrained(directory)
    return str(directory)


def save_text_model(model_class: type) -> str:
    torch.manual_seed(0)
    tokenizer = train_tokenizer()
    config = model_class.config_class(
        vocab_size=len(tokenizer), hidden_size=16, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, max_position_embeddings=1024, bos_token_id=0, eos_token_id=0,
        pad_token_id=0,
    )  # fmt: skip
    return save_pretrained(model_class(config), tokenizer)


@cache
def get_causal_model_path() -> str:
    return save_text_model(transformers.LlamaForCausalLM)


@cache
def get_masked_model_path() -> str:
    return save_text_model(transformers.BertForMaskedLM)


@cache
def get_siglip_path() -> str:
    import tiny_vision

    return save_pretrained(*tiny_vision.get_base_model("siglip"))


def select_auxiliary_models(*, is_tiny: bool) -> AbstractContextManager:
    """Return a context in which, if `is_tiny`, leakmeter's auxiliary text models are local."""
    if not is_tiny:
        return nullcontext()
    masked_model, causal_model = get_masked_model_path(), get_causal_model_path()
    return mock.patch.dict(
        DEFAULT_AUXILIARY_MODELS, mask=masked_model, embed=masked_model, paraphrase=causal_model
    )
