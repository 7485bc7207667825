"""Fine-tuning a copy of a vision-language model, to serve as a shadow model."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from leakmeter.data.images import Pair
from leakmeter.models.networks.devices import copy_network_for_training
from leakmeter.models.networks.state import fork_torch_rng
from leakmeter.models.vision.generative import VisionLanguageModel

VISION_TUNING_BATCH_SIZE = 2
DEFAULT_VISION_TUNING_EPOCHS = 3
MAX_VISION_FULL_TUNING_PARAMETERS = 50_000_000


def fine_tune_vision_language_model(
    base_model: VisionLanguageModel,
    pairs: Sequence[Pair],
    prompt: str,
    seed: int,
    epochs: int = DEFAULT_VISION_TUNING_EPOCHS,
    on_step: Callable[[], None] = lambda: None,
) -> VisionLanguageModel:
    """Train a copy of `base_model` with AdamW on the texts, with the image encoder frozen.

    A model with more than `MAX_VISION_FULL_TUNING_PARAMETERS` parameters trains a LoRA adapter.

    Args:
        base_model: The model to copy. It is not modified.
        pairs: The training images with their texts.
        prompt: The prompt for pairs that have none.
        seed: The seed of the shuffling, dropout and adapter initialization.
        epochs: The number of passes over `pairs`.
        on_step: Called after each pair, to report progress.

    Returns:
        The fine-tuned copy.

    Raises:
        InputError: If `base_model` has offloaded weights.
    """
    import peft

    rng = np.random.default_rng(seed)
    tuned = VisionLanguageModel(
        copy_network_for_training(base_model.network),
        base_model.processor,
        f"a shadow of {base_model.description}",
    )
    frozen_module_ids = {
        id(module)
        for module in (*tuned.image_encoder.modules(), tuned.network.get_output_embeddings())
    }
    tunes_all_weights = tuned.network.num_parameters() <= MAX_VISION_FULL_TUNING_PARAMETERS
    tuned.network.requires_grad_(tunes_all_weights)
    if not tunes_all_weights:
        lora_layer_names = [
            name
            for name, module in tuned.network.named_modules()
            if id(module) not in frozen_module_ids and type(module).__name__ in ("Linear", "Conv1D")
        ]
        with fork_torch_rng(seed):
            peft.inject_adapter_in_model(
                peft.LoraConfig(r=16, lora_alpha=32, target_modules=lora_layer_names), tuned.network
            )
    weights = [weight for weight in tuned.network.parameters() if weight.requires_grad]
    if not tunes_all_weights:
        for weight in weights:
            weight.data = weight.data.float()
    optimizer = torch.optim.AdamW(weights, 1e-3 if tunes_all_weights else 5e-4)
    order = np.concatenate([rng.permutation(len(pairs)) for _ in range(epochs)])
    for step, pair in enumerate((pairs[index] for index in order.tolist()), start=1):
        with tuned.condition_on_image(
            pair.decode_image(), pair.prompt or prompt, training=True
        ) as conditioned:
            torch.manual_seed(seed + step)
            (-conditioned.run_forward_pass(pair.text)[0].mean()).backward()
        if step % VISION_TUNING_BATCH_SIZE == 0:
            torch.nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
            optimizer.zero_grad()
        on_step()
    return tuned
