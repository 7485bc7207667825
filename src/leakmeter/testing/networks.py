"""The synthetic language and multimodal scenarios. Importing this module imports torch."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from leakmeter.core.attacks import Attack, Need
from leakmeter.models.networks import loading, state
from leakmeter.testing.scenarios import WORDS, Scenario, generate_texts

_SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "<image>", "<mask>", "user", "assistant"]
_TOKEN_IDS = {token: index for index, token in enumerate(_SPECIAL_TOKENS + WORDS)}
_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}"
    "{{ '</s>' if m.role == 'assistant' else '' }}{% endfor %}"
    "{{ 'assistant ' if add_generation_prompt else '' }}"
)
_RECORD_COUNT = 64
_CAPTION_WORD_COUNT = 4
_SPECIAL_IDS: dict[str, Any] = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYER_CONFIG: dict[str, Any] = {
    "hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4,
}  # fmt: skip
_VISION_CONFIG = _LAYER_CONFIG | {"image_size": 16, "patch_size": 8}
_TEXT_CONFIG = (
    _LAYER_CONFIG | _SPECIAL_IDS | {"vocab_size": len(_TOKEN_IDS), "max_position_embeddings": 64}
)


def create_network_scenarios(attack: Attack) -> list[Scenario]:
    """Return the scenarios that meet the needs of a language or multimodal attack."""
    with state.fork_torch_rng(0), loading.suppress_transformers_logging():
        if attack.family == "language":
            return [
                _create_language_scenario(bool(attack.needs & {Need.PROMPTS, Need.PREFERENCES}))
            ]
        excluded_needs = {"clip": Need.CAPTIONS, "llava": Need.EMBEDDINGS}
        return [
            _create_multimodal_scenario(kind)
            for kind, need in excluded_needs.items()
            if need not in attack.needs
        ]


def _build_tokenizer(template: str = "<s> $A") -> Any:
    tokenizer = Tokenizer(models.WordLevel(_TOKEN_IDS, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>",
        unk_token="<unk>", mask_token="<mask>", extra_special_tokens={"image_token": "<image>"},
        model_max_length=64,
    )  # fmt: skip


def _train_network(
    base_model: Any, texts: Sequence[str], get_batch: Callable[[], Any], step_count: int
) -> Any:
    """Return a trained copy of `base_model`, with an offset on the embeddings of seen words.

    The offset plants a leak for linear probes. So little training leaves them too weak a signal.
    """
    model = deepcopy(base_model).train()
    seen_ids = sorted({_TOKEN_IDS[word] for text in texts for word in text.split()})
    getattr(model, "text_model", model).get_input_embeddings().weight.data[seen_ids, :8] += 0.15
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, fused=True)
    with state.fork_torch_rng(0), torch.enable_grad():
        for _ in range(step_count):
            model(**get_batch()).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


def _train_language_model(base_model: Any, texts: Sequence[str], step_count: int) -> Any:
    """Train on `texts`, mixed with random texts that keep the model's probabilities calibrated."""
    ids = _build_tokenizer()(list(texts), return_tensors="pt").input_ids

    def sample_batch() -> dict[str, Any]:
        random_ids = torch.randint(len(_SPECIAL_TOKENS), len(_TOKEN_IDS), (8, ids.shape[1]))
        batch = torch.cat([ids[torch.randperm(len(ids))[:32]], random_ids])
        return {"input_ids": batch, "labels": batch}

    return _train_network(base_model, texts, sample_batch, step_count)


@cache
def _save_masked_model() -> TemporaryDirectory[str]:
    """Save an untrained masked model. The directory is deleted when the process exits."""
    directory = TemporaryDirectory(prefix="leakmeter-")
    with state.fork_torch_rng(0):
        transformers.BertForMaskedLM(
            transformers.BertConfig(**_TEXT_CONFIG | {"num_hidden_layers": 0})
        ).save_pretrained(directory.name)
    _build_tokenizer().save_pretrained(directory.name)
    return directory


@cache
def _build_base_language_model() -> tuple[Any, Any]:
    with state.fork_torch_rng(0):
        return (
            transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TEXT_CONFIG)).eval(),
            _build_tokenizer(),
        )


@cache
def _create_language_scenario(has_preferences: bool) -> Scenario:
    base_model, tokenizer = _build_base_language_model()
    splits: list[Any] = [generate_texts(_RECORD_COUNT, 7, seed) for seed in (1, 2, 3)]
    masked_path = _save_masked_model().name
    options = {
        "reference": base_model,
        "references": 2,
        "neighbors": 3,
        "helpers": {
            "mask": masked_path,
            "embed": masked_path,
            "paraphrase": (base_model, tokenizer),
        },
    }
    if not has_preferences:
        return Scenario(
            (_train_language_model(base_model, splits[0], 80), tokenizer),
            splits[0],
            splits[1],
            splits[2],
            options,
        )
    for seed, texts in enumerate(splits, 4):
        texts[:] = [
            {"prompt": text[:14], "chosen": text[14:], "rejected": f" {rejected}"}
            for text, rejected in zip(texts, generate_texts(_RECORD_COUNT, 4, seed), strict=True)
        ]
    return Scenario(
        _create_language_scenario(False).model,
        splits[0],
        splits[1],
        splits[2],
        options | {"template": "{prompt}"},
        shared_queries=2,
    )


@cache
def _build_base_vision_model(kind: str) -> tuple[Any, Any]:
    image_processor = transformers.CLIPImageProcessorPil(
        size={"height": 16, "width": 16}, crop_size={"height": 16, "width": 16}
    )
    with state.fork_torch_rng(0):
        if kind == "clip":
            return (
                transformers.CLIPModel(
                    transformers.CLIPConfig(
                        text_config=_TEXT_CONFIG, vision_config=_VISION_CONFIG, projection_dim=48
                    )
                ).eval(),
                transformers.CLIPProcessor(image_processor, _build_tokenizer("<s> $A </s>")),
            )
        config = transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(**_VISION_CONFIG), image_token_index=4,
            text_config=transformers.LlamaConfig(**_TEXT_CONFIG), vision_feature_layer=-1,
            **_SPECIAL_IDS,
        )  # fmt: skip
        model = transformers.LlavaForConditionalGeneration(config).eval()
        # Captions sampled at a high temperature would otherwise run to the token limit.
        model.generation_config.exponential_decay_length_penalty = _CAPTION_WORD_COUNT - 1, 100.0
        return (
            model,
            transformers.LlavaProcessor(
                image_processor,
                _build_tokenizer(),
                8,
                "default",
                _CHAT_TEMPLATE,
                num_additional_image_tokens=1,
            ),
        )


def _train_vision_model(
    pairs: Sequence[dict[str, Any]], seed: int = 0, kind: str = "llava"
) -> tuple[Any, Any]:
    """Return a model that has memorized `pairs`, and its processor. It is a `train` function."""
    base_model, processor = _build_base_vision_model(kind)
    captions = [pair["text"] for pair in pairs]
    template = "{}" if kind == "clip" else "user <image> Describe assistant {} </s>"
    batch = dict(
        processor(
            images=[pair["image"] for pair in pairs],
            text=list(map(template.format, captions)),
            return_tensors="pt",
        )
    )
    labels = batch["input_ids"].clone()
    labels[:, : -_CAPTION_WORD_COUNT - 1] = -100
    batch |= {"return_loss": True} if kind == "clip" else {"labels": labels}
    return _train_network(base_model, captions, lambda: batch, 70), processor


@cache
def _create_multimodal_scenario(kind: str) -> Scenario:
    pixels = np.random.default_rng(0).integers(
        256, size=(3, _RECORD_COUNT, 4, 4, 3), dtype=np.uint8
    )
    members, non_members, unseen = (
        [
            {"image": Image.fromarray(image), "text": text}
            for image, text in zip(
                images, generate_texts(_RECORD_COUNT, _CAPTION_WORD_COUNT, seed), strict=True
            )
        ]
        for seed, images in enumerate(pixels.repeat(4, axis=2).repeat(4, axis=3))
    )
    options: dict[str, Any] = {"reference": _build_base_vision_model(kind)}
    if kind == "llava":
        options |= {
            "prompt": "Describe",
            "train": _train_vision_model,
            "helpers": {
                "match": _create_multimodal_scenario("clip").model,
                "paraphrase": _build_base_language_model(),
            },
        }
    return Scenario(_train_vision_model(members, kind=kind), members, non_members, unseen, options)
