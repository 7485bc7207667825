"""Tiny language models that train in seconds, their texts, and a loopback server for them."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
import transformers
from loopback import serve_json
from tokenizers import ByteLevelBPETokenizer

END = "<|end|>"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>\n"
    "{% if m.reasoning_content %}{{ m.reasoning_content }}\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments }}{% endfor %}"
    "<|end|>{% endfor %}"
)
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
WORDS = [first + second for first in SYLLABLES[::5] for second in SYLLABLES[1::7]]
PUBLIC_DOMAIN, PRIVATE_DOMAIN = 0, 1


def generate_sentences(
    count: int, seed, word_count: int = 12, domain: int = PRIVATE_DOMAIN
) -> list[str]:
    """Draw words from a Zipf distribution whose order depends on `domain`."""
    weights = 1 / (np.random.default_rng(domain).permutation(len(WORDS)) + 10)
    rng = np.random.default_rng(seed)
    rows = rng.choice(WORDS, (count, word_count), p=weights / weights.sum())
    return [" ".join(row) for row in rows]


@cache
def train_tokenizer() -> transformers.PreTrainedTokenizerFast:
    backend = ByteLevelBPETokenizer()
    special_tokens = [END, "<|user|>", "<|assistant|>"]
    corpus = generate_sentences(3000, 0, 4)
    backend.train_from_iterator(corpus, 700, special_tokens=special_tokens, show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token=END, pad_token=END
    )


def get_chat_tokenizer(template: str = CHAT_TEMPLATE) -> transformers.PreTrainedTokenizerFast:
    tokenizer = copy.deepcopy(train_tokenizer())
    tokenizer.chat_template = template
    return tokenizer


def train_model(
    model,
    texts: list[str],
    epoch_count: int = 1,
    learning_rate: float = 5e-3,
    prompts: list[str] | None = None,
    seed: int = 0,
):
    """Train a copy of `model`, with no loss on the `prompts` that the texts begin with."""
    torch.manual_seed(seed)
    model, tokenizer = copy.deepcopy(model).train(), train_tokenizer()
    batch = tokenizer(texts, padding=True, return_tensors="pt", return_offsets_mapping=True)
    is_masked = batch.attention_mask == 0
    if prompts:
        prompt_lengths = torch.tensor([*map(len, prompts)])
        is_masked |= batch.offset_mapping[..., 1] <= prompt_lengths[:, None]
    labels = batch.input_ids.masked_fill(is_masked, -100)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    for _ in range(epoch_count):
        for rows in torch.randperm(len(texts)).split(32):
            model(input_ids=batch.input_ids[rows], labels=labels[rows]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


@cache
def train_base_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(train_tokenizer()), hidden_size=64, intermediate_size=128,
        num_hidden_layers=1, num_attention_heads=4, max_position_embeddings=256,
        bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    texts = generate_sentences(4000, 0, 20, PUBLIC_DOMAIN)
    return train_model(transformers.LlamaForCausalLM(config), texts)


def compute_echo(model, tokenizer, prompt: str) -> dict:
    """Return the `logprobs` of a completions reply that echoes `prompt` and adds one token."""
    encoded = tokenizer(prompt, return_offsets_mapping=True)
    with torch.no_grad():
        log_probs = model(torch.tensor([encoded.input_ids])).logits[0].log_softmax(-1)
    next_ids = [*encoded.input_ids[1:], int(log_probs[-1].argmax())]
    tokens = [prompt[start:end] for start, end in encoded.offset_mapping]
    return {
        "tokens": [*tokens, tokenizer.decode(next_ids[-1:])],
        "token_logprobs": [None, *log_probs[range(len(next_ids)), next_ids].tolist()],
        "top_logprobs": [None, *({"best": value} for value in log_probs.amax(-1).tolist())],
    }


@contextmanager
def serve_completions(respond: Callable[[str], dict | None]) -> Iterator[str]:
    """Yield the URL of a server whose `logprobs` are `respond(prompt)`. None means 404."""

    def complete_prompt(request: dict) -> dict | None:
        if request.get("echo") and (logprobs := respond(request["prompt"])):
            return {"choices": [{"text": "".join(logprobs["tokens"]), "logprobs": logprobs}]}
        return None

    with serve_json(complete_prompt) as url:
        yield f"{url}/v1#tiny"
