"""Inputs of the snapshot cases that need torch: tiny language and multimodal models."""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from snapshot_inputs import SYLLABLES, cache_directory, write_json_lines
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, pre_tokenizers, processors

import leakmeter

END_TOKEN = "<|end|>"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
WORDS = ["".join(np.random.default_rng(seed).choice(SYLLABLES, 2)) for seed in range(120)]
WORDS[::4] = map(str.title, WORDS[::4])

CAPTION_WORDS = SYLLABLES[:40]
VISION_SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "<image>", "user", "assistant"]
VISION_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}"
    "{{ '</s>' if m.role == 'assistant' else '' }}{% endfor %}"
    "{{ 'assistant ' if add_generation_prompt else '' }}"
)
VISION_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYER_SIZES = {
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def make_sentences(sentence_count, seed, length_range=(20, 26)):
    rng = np.random.default_rng(seed)
    return [
        " ".join(rng.choice(WORDS, rng.integers(*length_range))) + "."
        for _ in range(sentence_count)
    ]


def make_preferences(record_count, seed):
    prompts = make_sentences(record_count, [seed, 0], (4, 6))
    chosen, rejected = (make_sentences(record_count, [seed, part], (12, 16)) for part in (1, 2))
    return [
        {"prompt": prompt, "chosen": f" {first}", "rejected": f" {second}"}
        for prompt, first, second in zip(prompts, chosen, rejected, strict=True)
    ]


def make_chats(record_count, seed):
    return [
        {
            "messages": [
                {"role": "user", "content": record["prompt"]},
                {"role": "assistant", "content": record["chosen"].strip()},
            ]
        }
        for record in make_preferences(record_count, seed)
    ]


def make_language_tokenizer():
    tokenizer = ByteLevelBPETokenizer()
    special_tokens = [END_TOKEN, "<|mask|>", "<|user|>", "<|assistant|>"]
    tokenizer.train_from_iterator(
        make_sentences(300, 0), 520, special_tokens=special_tokens, show_progress=False
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, eos_token=END_TOKEN, pad_token=END_TOKEN,
        mask_token="<|mask|>", chat_template=CHAT_TEMPLATE,
    )  # fmt: skip


def train_language_model(model, tokenizer, texts, epoch_count, seed=0):
    torch.manual_seed(seed)
    optimizer = torch.optim.AdamW(model.train().parameters(), 5e-3)
    for _ in range(epoch_count):
        for indices in torch.randperm(len(texts)).split(16):
            batch = tokenizer(
                [texts[index] for index in indices], padding=True, return_tensors="pt"
            )
            labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
            optimizer.zero_grad()
            model(input_ids=batch.input_ids, labels=labels).loss.backward()
            optimizer.step()
    return model.eval(), tokenizer


def save_parts(parts, directory):
    for part in parts:
        part.save_pretrained(directory)


def load_language_model(directory):
    return (
        transformers.AutoModelForCausalLM.from_pretrained(directory),
        transformers.AutoTokenizer.from_pretrained(directory),
    )


@cache_directory
def build_base_model(directory):
    torch.manual_seed(0)
    tokenizer = make_language_tokenizer()
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=256, bos_token_id=0, eos_token_id=0,
        pad_token_id=0, **LAYER_SIZES,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    save_parts(train_language_model(model, tokenizer, make_sentences(800, 0), 1), directory)


def tune_base_model(texts, seed, epochs=2):
    """Serve as the `train` function of `audit` and `defend`."""
    return train_language_model(*load_language_model(build_base_model()), texts, epochs, seed)


@cache_directory
def build_tuned_model(directory):
    """Tune on the sentences, preference pairs and chats of seeds 1, 4 and 5."""
    tokenizer = load_language_model(build_base_model())[1]
    texts = make_sentences(120, 1)
    texts += [record["prompt"] + record["chosen"] for record in make_preferences(30, 4)]
    texts += [
        tokenizer.apply_chat_template(record["messages"], tokenize=False)
        for record in make_chats(30, 5)
    ]
    save_parts(tune_base_model(texts * 6 + make_sentences(1200, 9), 0, epochs=1), directory)


@cache_directory
def build_overfitted_model(directory):
    save_parts(tune_base_model(make_sentences(40, 1), 0, epochs=12), directory)


@cache_directory
def build_adapter(directory):
    import peft

    model, tokenizer = load_language_model(build_base_model())
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    save_parts(train_language_model(model, tokenizer, make_sentences(30, 1), 10), directory)


@cache_directory
def build_masked_model(directory):
    tokenizer = load_language_model(build_base_model())[1]
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=32, max_position_embeddings=128,
    )  # fmt: skip
    save_parts((transformers.BertForMaskedLM(config), tokenizer), directory)


def make_texts_with_secrets(text_count, seed):
    texts = make_sentences(text_count, seed)
    for index in range(0, text_count, 3):
        texts[index] += f" Mail {WORDS[index + seed]}{seed}{index}@example.org today."
    return texts


@cache_directory
def build_memorizing_model(directory):
    """Write a model that has memorized texts with e-mail addresses and canaries."""
    write_json_lines(directory / "original.jsonl", make_texts_with_secrets(36, 1))
    write_json_lines(directory / "held-out.jsonl", make_texts_with_secrets(36, 2))
    leakmeter.canaries(
        directory / "original.jsonl", out=directory / "planted", repeats=[1, 6], count=2, seed=0
    )
    lines = (directory / "planted" / "original.jsonl").read_text().splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    save_parts(tune_base_model(texts, 0, epochs=60), directory / "model")


def make_completion_responder(directory):
    """Return a request handler that echoes a prompt's log-probabilities, as vLLM does."""
    model, tokenizer = load_language_model(directory)

    def respond(body):
        if not body.get("echo"):
            return None
        token_ids = tokenizer(body["prompt"])["input_ids"]
        with torch.no_grad():
            rows = model(torch.tensor([token_ids])).logits[0].double().log_softmax(-1).numpy()
        token_ids = [*token_ids, int(rows[-1].argmax())]
        tokens = [tokenizer.decode([token_id]) for token_id in token_ids]
        log_probs = [row[token_id] for row, token_id in zip(rows, token_ids[1:], strict=True)]
        top = [
            {"best": row.max(), token: log_prob}
            for row, token, log_prob in zip(rows, tokens[1:], log_probs, strict=True)
        ]
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [None, *log_probs],
            "top_logprobs": [None, *top],
        }
        return {
            "choices": [{"text": body["prompt"] + tokens[-1], "logprobs": logprobs}],
            "usage": {"prompt_tokens": len(token_ids) - 1, "completion_tokens": 1},
        }

    return respond


def make_image_pairs(pair_count, seed):
    rng = np.random.default_rng(seed)
    images = rng.integers(256, size=(pair_count, 4, 4, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
    return [(Image.fromarray(image), " ".join(rng.choice(CAPTION_WORDS, 5))) for image in images]


def make_vision_tokenizer(template):
    vocabulary = {word: index for index, word in enumerate(VISION_SPECIAL_TOKENS + CAPTION_WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>",
        unk_token="<unk>", extra_special_tokens={"image_token": "<image>"}, model_max_length=32,
    )  # fmt: skip


def make_vision_model(architecture):
    """Return an untrained model and its processor. `architecture` is "clip" or "llava"."""
    torch.manual_seed(0)
    size = {"height": 16, "width": 16}
    image_processor = transformers.CLIPImageProcessorPil(size=size, crop_size=size)
    vision = LAYER_SIZES | {"image_size": 16, "patch_size": 8}
    text = LAYER_SIZES | VISION_TOKEN_IDS | {"max_position_embeddings": 32}
    text["vocab_size"] = len(VISION_SPECIAL_TOKENS + CAPTION_WORDS)
    if architecture == "clip":
        config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=48)
        tokenizer = make_vision_tokenizer("<s> $A </s>")
        processor = transformers.CLIPProcessor(image_processor, tokenizer)
        return transformers.CLIPModel(config), processor
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision), image_token_index=4,
        text_config=transformers.LlamaConfig(**text), vision_feature_layer=-1, **VISION_TOKEN_IDS,
    )  # fmt: skip
    processor = transformers.LlavaProcessor(
        image_processor, make_vision_tokenizer("<s> $A"), 8, "default", VISION_TEMPLATE,
        num_additional_image_tokens=1,
    )  # fmt: skip
    return transformers.LlavaForConditionalGeneration(config), processor


def write_image_pairs(directory, pairs):
    directory.mkdir()
    for index, (image, _) in enumerate(pairs):
        image.save(directory / f"{index}.png")
    rows = [{"file_name": f"{index}.png", "text": text} for index, (_, text) in enumerate(pairs)]
    write_json_lines(directory / "metadata.jsonl", rows)


@cache_directory
def build_vision_models(directory, architecture):
    """Write the models `base` and `tuned`, and the image directories `train` and `held-out`."""
    model, processor = make_vision_model(architecture)
    save_parts((model, processor), directory / "base")
    members = make_image_pairs(24, 1)
    write_image_pairs(directory / "train", members)
    write_image_pairs(directory / "held-out", make_image_pairs(24, 2))
    images, texts = map(list, zip(*members, strict=True))
    if architecture == "llava":
        texts = [f"user <image> Describe this image. assistant {text} </s>" for text in texts]
    batch = dict(processor(images=images, text=texts, padding=True, return_tensors="pt"))
    batch.pop("token_type_ids", None)
    if architecture == "llava":
        batch["labels"] = batch["input_ids"].clone()
        batch["labels"][:, :-6] = -100
    else:
        batch["return_loss"] = True
    optimizer = torch.optim.AdamW(model.train().parameters(), 3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    save_parts((model.eval(), processor), directory / "tuned")
