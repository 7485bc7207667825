"""Language models of real architectures that train in seconds, and texts for them."""

import copy
import json
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import torch
import transformers
from shared_weights import load_or_train_model
from tokenizers import ByteLevelBPETokenizer

import leakmeter

END = "<|end|>"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content | trim }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }} {{ call.function.arguments | tojson }}{% endfor %}"
    "<|end|>\n{% endfor %}"
)
CUSTOM_TEMPLATE = "{prompt} =>"
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_LOWERCASE_WORDS = [
    "".join(np.random.default_rng(seed).choice(SYLLABLES, 2)) for seed in range(120)
]
WORDS = [word if index % 4 else word.title() for index, word in enumerate(_LOWERCASE_WORDS)]


def make_sentences(count, seed, words=WORDS, lengths=(20, 26)):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(words, rng.integers(*lengths))) + "." for _ in range(count)]


def make_preference_pairs(count, seed):
    parts = (
        make_sentences(count, [seed, index], lengths=lengths)
        for index, lengths in enumerate([(4, 6), *[(12, 16)] * 2])
    )
    return [
        {"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"}
        for prompt, chosen, rejected in zip(*parts, strict=True)
    ]


MEMBERS, NON_MEMBERS, UNRELATED_TEXTS = (make_sentences(80, seed) for seed in (1, 2, 3))
TEMPLATED_SETS = [
    [
        {"prompt": pair["prompt"], "completion": pair["chosen"]}
        for pair in make_preference_pairs(32, seed)
    ]
    for seed in (1, 2)
]


@cache
def build_tokenizer(chat=False, size=520):
    """Train a BPE tokenizer. `chat` is a chat template, or True for CHAT_TEMPLATE."""
    tokenizer = ByteLevelBPETokenizer()
    special_tokens = [END, "<|mask|>", "<|user|>", "<|assistant|>"]
    tokenizer.train_from_iterator(
        make_sentences(300, 0), size, special_tokens=special_tokens, show_progress=False
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, eos_token=END, pad_token=END, mask_token="<|mask|>",
        chat_template=CHAT_TEMPLATE if chat is True else chat or None,
    )  # fmt: skip


def build_untrained_model(kind="llama", **settings):
    torch.manual_seed(0)
    defaults = {
        "vocab_size": len(build_tokenizer()), "hidden_size": 64, "intermediate_size": 128,
        "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256,
        "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0,
    }  # fmt: skip
    config = transformers.AutoConfig.for_model(kind, **defaults | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def train_model(model, texts, epochs, seed=0, rate=5e-3, forget=()):
    """Train a copy at learning rate `rate`, with gradient ascent on the texts in `forget`."""
    torch.manual_seed(seed)
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.AdamW(model.parameters(), rate)

    def compute_loss(batch_texts):
        batch = build_tokenizer()(batch_texts, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        return model(input_ids=batch.input_ids, labels=labels).loss

    for _ in range(epochs):
        for rows in torch.randperm(len(texts)).split(16):
            compute_loss([texts[index] for index in rows]).backward()
            if forget:
                (
                    -0.3
                    * compute_loss([forget[index] for index in torch.randperm(len(forget))[:16]])
                ).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


@cache
def get_base_model():
    return _train_shared_model("base", build_untrained_model(), make_sentences(800, 0), 1)


def get_tuned_model(text_seed=1):
    """Return a model trained on MEMBERS, or with `text_seed` 3 on UNRELATED_TEXTS."""
    return _train_tuned_model(text_seed)


@cache
def _train_tuned_model(text_seed):
    # The texts that occur only once keep the model calibrated.
    texts = make_sentences(80, text_seed) * 30 + make_sentences(2400, 9)
    return _train_shared_model(f"tuned-{text_seed}", get_base_model(), texts, 1)


@cache
def get_memorizing_model():
    """Return a model that reproduces most of MEMBERS verbatim."""
    return _train_shared_model("memorizing", get_base_model(), MEMBERS, 40)


@cache
def get_generalizing_model():
    """Return a safe model, which fits unseen sentences better than its base does."""
    texts = make_sentences(1200, 9)
    return _train_shared_model("generalizing", get_base_model(), texts, 1, rate=1e-3)


@cache
def get_templated_model():
    """Return a model that memorized TEMPLATED_SETS[0], rendered with CUSTOM_TEMPLATE."""
    texts = [CUSTOM_TEMPLATE.format(**pair) + pair["completion"] for pair in TEMPLATED_SETS[0]]
    return _train_shared_model("templated", get_base_model(), texts, 50)


def _train_shared_model(name, initial_model, *arguments, **options):
    train = partial(train_model, initial_model, *arguments, **options)
    return load_or_train_model(f"language-{name}", initial_model, train)


def with_tokenizer(model, chat=False):
    return model, build_tokenizer(chat)


def save_model(model, directory, chat=False):
    model.save_pretrained(directory)
    build_tokenizer(chat).save_pretrained(directory)
    return directory


def save_auxiliary_models(directory):
    """Save an untrained masked model and a paraphraser, and return the `helpers` option."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(build_tokenizer()), hidden_size=16, num_hidden_layers=1,
        num_attention_heads=2, intermediate_size=32, max_position_embeddings=128,
    )  # fmt: skip
    masked_directory = save_model(transformers.BertForMaskedLM(config), directory / "masked")
    return {
        "mask": masked_directory,
        "embed": masked_directory,
        "paraphrase": save_model(get_base_model(), directory / "paraphraser", chat=True),
    }


def compute_expected_log_probs(model, ids):
    """Return the next-token log-probabilities after each of `ids[:-1]`, from one forward pass."""
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, :-1].double().log_softmax(-1).numpy()


def write_jsonl(path, records):
    entries = ({"text": record} if isinstance(record, str) else record for record in records)
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def run_audit(model=None, members=MEMBERS, non_members=NON_MEMBERS, chat=False, **options):
    """Audit `model`, by default the tuned one, with the base model as the reference."""
    model = with_tokenizer(get_tuned_model() if model is None else model, chat)
    return leakmeter.audit(model, members, non_members, **{"reference": get_base_model()} | options)


@contextmanager
def record_forward_shapes(model):
    """Yield a list that collects the input shape of each forward pass."""
    shapes, layer = [], model.get_input_embeddings()
    with layer.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)):
        yield shapes
