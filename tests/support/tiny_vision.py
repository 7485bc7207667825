"""Image-text models of real architectures that memorize their pairs in seconds."""

import base64
import copy
import io
import json
from functools import cache

import numpy as np
import torch
import transformers
from loopback_servers import JsonHandler, run_mock_server
from PIL import Image
from shared_weights import load_or_train_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from leakmeter.data.images import read_image_text_pairs
from leakmeter.models.vision.generative import VisionLanguageModel

WORDS = [consonant + vowel for consonant in "bdfgklmn" for vowel in "aeiou"]
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<image>", "user", "assistant"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}"
    "{{ '</s>' if m.role == 'assistant' else '' }}{% endfor %}"
    "{{ 'assistant ' if add_generation_prompt else '' }}"
)
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
TEXT = SIZES | IDS | {"vocab_size": len(SPECIAL) + len(WORDS), "max_position_embeddings": 32}


def make_pairs(count, seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(256, size=(count, 4, 4, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
    return [(Image.fromarray(image), " ".join(rng.choice(WORDS, 5))) for image in pixels]


MEMBERS, NON_MEMBERS, UNRELATED_PAIRS = (make_pairs(50, seed) for seed in (1, 2, 3))


def build_tokenizer(template="<s> $A </s>"):
    vocabulary = {word: index for index, word in enumerate(SPECIAL + WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>",
        unk_token="<unk>", extra_special_tokens={"image_token": "<image>"}, model_max_length=32,
    )  # fmt: skip


@cache
def get_base_model(kind):
    """Return an untrained model and its processor."""
    torch.manual_seed(0)
    image_size = {"height": 16, "width": 16}
    image_processor = transformers.CLIPImageProcessorPil(size=image_size, crop_size=image_size)
    if kind in ("clip", "siglip"):
        name = {"clip": "CLIP", "siglip": "Siglip"}[kind]
        config = getattr(transformers, f"{name}Config")(
            text_config=TEXT, vision_config=VISION, projection_dim=48
        )
        model = getattr(transformers, f"{name}Model")(config)
        return model, getattr(transformers, f"{name}Processor")(image_processor, build_tokenizer())
    if kind == "llava":
        config = transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(**VISION), image_token_index=4,
            text_config=transformers.LlamaConfig(**TEXT), vision_feature_layer=-1, **IDS,
        )  # fmt: skip
        processor = transformers.LlavaProcessor(
            image_processor,
            build_tokenizer("<s> $A"),
            8,
            "default",
            TEMPLATE,
            num_additional_image_tokens=1,
        )
        return transformers.LlavaForConditionalGeneration(config), processor
    if kind == "blip":
        text_config = TEXT | {"sep_token_id": 2, "encoder_hidden_size": 48}
        config = transformers.BlipConfig(
            text_config=text_config, vision_config=VISION | {"initializer_range": 0.02}
        )
        return transformers.BlipForConditionalGeneration(config), transformers.BlipProcessor(
            image_processor, build_tokenizer()
        )
    decoder = transformers.GPT2Config(
        vocab_size=TEXT["vocab_size"], n_embd=48, n_layer=1, n_head=2, n_positions=32,
        resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **IDS,
    )  # fmt: skip
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VISION | {"num_hidden_layers": 1}),
        decoder,
        decoder_start_token_id=1,
        **IDS,
    )
    processor = transformers.VisionTextDualEncoderProcessor(
        image_processor, build_tokenizer("$A </s>")
    )
    return transformers.VisionEncoderDecoderModel(config), processor


def build_batch(kind, pairs):
    """Return a labeled training batch, built as the model's documentation shows."""
    processor, (images, texts) = get_base_model(kind)[1], map(list, zip(*pairs, strict=True))
    if kind == "llava":
        texts = [f"user <image> Describe this image. assistant {text} </s>" for text in texts]
    padding = "max_length" if kind == "siglip" else True
    batch = dict(processor(images=images, text=texts, padding=padding, return_tensors="pt"))
    batch.pop("token_type_ids", None)
    if kind in ("clip", "siglip"):
        return batch | {"return_loss": True}
    labels = batch["input_ids"].clone()
    if kind == "llava":
        labels[:, :-6] = -100
    inputs = {"pixel_values": batch["pixel_values"]} if kind == "vit-gpt2" else batch
    return inputs | {"labels": labels}


def train_model(kind, pairs, steps=None):
    model, batch = copy.deepcopy(get_base_model(kind)[0]).train(), build_batch(kind, pairs)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3 if kind != "siglip" else 1e-3)
    torch.manual_seed(0)
    for _ in range(steps or (60 if kind == "clip" else 90)):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return model.eval(), get_base_model(kind)[1]


def get_tuned_model(kind, training_set="members"):
    """Return a model trained on MEMBERS, or else on UNRELATED_PAIRS, and its processor."""
    return _train_tuned_model(kind, training_set)


@cache
def _train_tuned_model(kind, training_set):
    pairs = MEMBERS if training_set == "members" else UNRELATED_PAIRS
    base_model, processor = get_base_model(kind)
    name = f"vision-{kind}-{training_set}"
    return load_or_train_model(name, base_model, lambda: train_model(kind, pairs)[0]), processor


def wrap_generative_model(model):
    return VisionLanguageModel(*model, "tiny")


def read_pairs(pairs):
    return read_image_text_pairs(pairs, "pairs")[0]


def save_model(model, directory):
    for part in model:
        part.save_pretrained(directory)
    return directory


def write_image_directory(directory, pairs):
    """Save `pairs` in the ImageFolder layout, and return `directory`."""
    directory.mkdir()
    with (directory / "metadata.jsonl").open("w") as metadata:
        for index, (image, text) in enumerate(pairs):
            image.save(directory / f"{index}.png")
            print(json.dumps({"file_name": f"{index}.png", "text": text}), file=metadata)
    return directory


class VisionHandler(JsonHandler):
    """A chat server for `server.model`, which answers 401 after `server.max_request_count`."""

    def do_GET(self):
        self.reply(200, {"data": [{"id": "tiny"}]})

    def do_POST(self):
        server, body, text = self.server, self.body(), "Hello"
        if server.request_count == server.max_request_count:
            return self.reply(401, {})
        if isinstance(content := body["messages"][0]["content"], list):
            image_bytes = base64.b64decode(content[0]["image_url"]["url"].partition(",")[2])
            image, prompt = Image.open(io.BytesIO(image_bytes)), content[1]["text"]
            temperatures = [body["temperature"] if server.uses_temperature else 0.0]
            rng = np.random.default_rng([body["seed"], *image_bytes[-20:]])
            with server.lock, server.model.condition_on_image(image, prompt) as conditioned:
                (text,), _ = conditioned.generate_texts(temperatures, body["max_tokens"], rng)
                server.request_count += 1
        return self.reply(200, {"choices": [{"message": {"content": text}}]})


def run_vision_server(model, uses_temperature=True, max_request_count=None):
    """Return a context that serves `model`, a (network, processor) pair, on loopback."""
    return run_mock_server(
        VisionHandler,
        model=wrap_generative_model(model),
        request_count=0,
        uses_temperature=uses_temperature,
        max_request_count=max_request_count,
    )
