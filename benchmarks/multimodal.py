"""Membership inference on pretrained image-text models, tuned on half of the Tux Paint stamps.

    python benchmarks/multimodal.py DATA siglip|smolvlm [--cases tuned,pretrained]

It also counts the encoded images, the decoded images and the generation calls.
"""

import json
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import harness
import peft
import tiny_models
import torch
import transformers
from text_cases import sample_disjoint_sets

import leakmeter
from leakmeter.data.images import Pair, read_image_text_pairs
from leakmeter.demos.multimodal import fine_tune_pooling_heads
from leakmeter.models.vision.base import DualEncoder

USER_MESSAGE = {
    "role": "user",
    "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}],
}
TINY_DEFAULTS = {"size": 20, "cases": ["tuned"]}


def load_stamp_sets(data_directory: Path, set_size: int) -> tuple[list, list]:
    directory = data_directory / "tuxpaint_stamps"
    entries = map(json.loads, (directory / "metadata.jsonl").read_text("utf-8").splitlines())
    pairs = [(directory / entry["file_name"], entry["text"]) for entry in entries]
    return sample_disjoint_sets(pairs, set_size)


def build_siglip(model_id: str, members: list | None = None):
    """Return the model and processor, with both pooling heads tuned on `members` for 10 epochs."""
    model = transformers.AutoModel.from_pretrained(model_id, dtype=torch.bfloat16)
    processor = transformers.AutoProcessor.from_pretrained(model_id)
    if members:
        pairs = read_image_text_pairs(members, "members")[0]
        fine_tune_pooling_heads(DualEncoder(model, processor, ""), pairs, epochs=10)
    return model.bfloat16(), processor


def build_smolvlm(model_id: str, members: list | None = None):
    """Return the model and processor, with a rank-16 LoRA tuned on `members` for 3 epochs.

    The LoRA covers only the language model. Training does not use leakmeter's fine-tuning code.
    """
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_id, dtype=torch.bfloat16)
    processor = transformers.AutoProcessor.from_pretrained(model_id, do_image_splitting=False)
    if not members:
        return model, processor
    torch.manual_seed(0)
    batches = []
    for pair in read_image_text_pairs(members, "members")[0]:
        response = {"role": "assistant", "content": [{"type": "text", "text": pair.text}]}
        text = processor.apply_chat_template([USER_MESSAGE, response]).rstrip("\n")
        batch = processor(text=[text], images=[[pair.decode_image()]], return_tensors="pt")
        with torch.no_grad():
            image_features = model.get_image_features(
                batch["pixel_values"].bfloat16(), batch["pixel_attention_mask"]
            )
        labels = batch["input_ids"].clone()
        labels[:, : -len(processor.tokenizer(f" {pair.text}")["input_ids"]) - 1] = -100
        batches.append(
            {
                "input_ids": batch["input_ids"],
                "image_hidden_states": image_features.pooler_output,
                "labels": labels,
            }
        )
    peft_model = peft.get_peft_model(
        model, peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
    )
    weights = [weight for weight in peft_model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 3e-4)
    for _ in range(3):
        for step, index in enumerate(torch.randperm(len(batches))):
            peft_model(**batches[index]).loss.backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
    return peft_model.merge_and_unload().eval(), processor


# By name: the function that builds the model, its Hugging Face id and the default set size.
MODELS = {
    "siglip": (build_siglip, "google/siglip-base-patch16-224", 306),
    "smolvlm": (build_smolvlm, "HuggingFaceTB/SmolVLM-256M-Instruct", 64),
}


def measure_audit(case_name: str, target: tuple, sets: tuple[list, list], **options) -> None:
    network, counts = target[0], Counter()
    layer = next(module for name, module in network.named_modules() if "patch_embedding" in name)

    def patch_with_counter(owner, name: str, counter_key: str):
        function = getattr(owner, name)

        def call_and_count(*arguments, **keywords):
            counts[counter_key] += 1
            return function(*arguments, **keywords)

        return mock.patch.object(owner, name, call_and_count)

    start_time = time.perf_counter()
    with ExitStack() as stack:
        stack.enter_context(
            layer.register_forward_hook(lambda _, inputs, __: counts.update(encoded=len(inputs[0])))
        )
        stack.enter_context(patch_with_counter(Pair, "decode_image", "decoded"))
        if hasattr(network, "generate"):
            stack.enter_context(patch_with_counter(network, "generate", "generations"))
        result = leakmeter.audit(target, *sets, dtype="bfloat16", **options).result
    metrics, image_count = result.headline.figures, sum(map(len, sets))
    tpr = f"{metrics.get_tpr().value:.1%}" if metrics.get_tpr() else "not measurable"
    counts_per_image = {key: round(count / image_count, 2) for key, count in counts.items()}
    print(
        f"{case_name}: {result.verdict} ({result.reason}), headline {result.headline.attacks} AUC "
        f"{metrics.auc.value:.3f}, TPR {tpr}, per image {counts_per_image}, "
        f"{time.perf_counter() - start_time:.0f} s"
    )
    for attack in result.attacks:
        if attack.status == "skipped":
            continue
        line = attack.note
        if attack.figures:
            line = f"AUC {attack.figures.auc.value:.3f}, p {attack.p_value:.2g}"
        if attack.set_p_value:
            line += f", set p {attack.set_p_value}"
        print(f"    {attack.id}: {line}", flush=True)


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("model", nargs="?", choices=MODELS, default="siglip")
    parser.add_argument("--cases", type=harness.parse_comma_list, default="tuned,pretrained")
    parser.add_argument("--size", type=int, help="the number of members, and of non-members")
    arguments = harness.parse_arguments(parser, tiny_defaults=TINY_DEFAULTS)
    build_model, model_id, default_set_size = MODELS[arguments.model]
    if arguments.tiny:
        model_id = tiny_models.get_siglip_path()
    sets = load_stamp_sets(arguments.data_directory, arguments.size or default_set_size)
    with tiny_models.select_auxiliary_models(is_tiny=arguments.tiny):
        if "tuned" in arguments.cases:
            target, reference = build_model(model_id, sets[0]), build_model(model_id)
            measure_audit("tuned", target, sets, reference=reference, attacks=["all"])
        if "pretrained" in arguments.cases:
            measure_audit("pretrained", build_model(model_id), sets)


if __name__ == "__main__":
    main()
