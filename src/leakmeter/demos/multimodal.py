"""A membership audit of a dual encoder whose last layers are fine-tuned on synthetic images."""

import json
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from rich.console import Console

import leakmeter
from leakmeter.data.images import Pair, read_image_text_pairs
from leakmeter.membership.multimodal.inputs import load_local_vision_model
from leakmeter.models.config import ModelConfig
from leakmeter.report.text import build_summary_table

DEMO_DUAL_ENCODER_NAME = "google/siglip-base-patch16-224"
DEMO_PAIR_COUNT = 40
_IMAGE_SIZE_PIXELS = 224
_EMBEDDING_BATCH_SIZE = 16
_TRAINING_BATCH_SIZE = 32
_COLORS = ("red", "green", "blue", "yellow", "purple", "orange", "black", "pink")
_TITLE_WORDS = (
    "harbor", "winter", "morning", "garden", "letter", "silence", "river", "market", "bridge",
    "sister", "echo", "lantern",
)  # fmt: skip


def run_demo(output_directory: Path, console: Console) -> None:
    """Fine-tune the dual encoder, and audit it with its base model as the reference."""
    directory = output_directory / "multimodal"
    model = load_local_vision_model(DEMO_DUAL_ENCODER_NAME, ModelConfig())
    members = generate_demo_pairs(directory / "train", DEMO_PAIR_COUNT, seed=0)
    non_members = generate_demo_pairs(directory / "test", DEMO_PAIR_COUNT, seed=1)
    console.print(
        f"Tuning the last layers of {DEMO_DUAL_ENCODER_NAME} on {DEMO_PAIR_COUNT} images."
    )
    fine_tune_pooling_heads(model, read_image_text_pairs(members, "members")[0], epochs=30)
    report = leakmeter.audit(
        (model.network, model.processor),
        members,
        non_members,
        reference=DEMO_DUAL_ENCODER_NAME,
        out=directory,
    )
    console.rule("SigLIP, tuned on synthetic images with random titles")
    console.print(build_summary_table(report.result, directory))


def generate_demo_pairs(directory: Path, pair_count: int, seed: int) -> Path:
    """Write abstract images with unrelated titles in ImageFolder layout, and return `directory`."""
    rng = np.random.default_rng(seed)
    metadata_lines = []
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(pair_count):
        image = Image.new("RGB", (_IMAGE_SIZE_PIXELS, _IMAGE_SIZE_PIXELS), "white")
        canvas = ImageDraw.Draw(image)
        for color in rng.choice(_COLORS, 4):
            box = np.sort(rng.integers(_IMAGE_SIZE_PIXELS, size=(2, 2)), axis=0).ravel().tolist()
            (canvas.ellipse if rng.random() < 0.5 else canvas.rectangle)(box, str(color))
        image.save(directory / f"{index}.png")
        title = " ".join(rng.choice(_TITLE_WORDS, 4, replace=False))
        metadata_lines.append(json.dumps({"file_name": f"{index}.png", "text": title}) + "\n")
    (directory / "metadata.jsonl").write_text("".join(metadata_lines))
    return directory


def fine_tune_pooling_heads(
    model: Any, pairs: Sequence[Pair], epochs: int, learning_rate: float = 1e-4
) -> None:
    """Train SigLIP's two pooling heads in place. Their inputs are computed only once.

    Args:
        model: A SigLIP model from `load_local_vision_model`.
        pairs: The training images and texts.
        epochs: The number of passes over `pairs`.
        learning_rate: AdamW's learning rate.
    """
    import torch

    heads = model.network.vision_model.head, model.network.text_model.head
    input_batches: list[list[torch.Tensor]] = [[], []]
    with (
        heads[0].register_forward_pre_hook(lambda _, args: input_batches[0].append(args[0])),
        heads[1].register_forward_pre_hook(lambda _, args: input_batches[1].append(args[0])),
    ):
        for batch in batched(pairs, _EMBEDDING_BATCH_SIZE, strict=False):
            model.embed_images([pair.decode_image() for pair in batch])
            model.embed_texts([pair.text for pair in batch])
    head_inputs = [torch.cat(batches).float() for batches in input_batches]
    weights = [weight for head in heads for weight in head.float().requires_grad_().parameters()]
    optimizer = torch.optim.AdamW(weights, learning_rate)
    rng = np.random.default_rng(0)
    batch_count = max(1, len(pairs) // _TRAINING_BATCH_SIZE)
    with model.enter_forward_context(training=True):
        for _ in range(epochs):
            for rows in np.array_split(rng.permutation(len(pairs)), batch_count):
                images, texts = (
                    torch.nn.functional.normalize(head(inputs[rows]))
                    for head, inputs in zip(heads, head_inputs, strict=True)
                )
                logits = (
                    images @ texts.T * model.network.logit_scale.exp() + model.network.logit_bias
                )
                # SigLIP's loss: matching pairs have the sign 1, and all others -1.
                signs = 2 * torch.eye(len(rows), device=logits.device) - 1
                optimizer.zero_grad()
                (-torch.nn.functional.logsigmoid(signs * logits).sum() / len(rows)).backward()
                optimizer.step()
