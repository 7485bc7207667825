"""Fine-tuning a copy of a language model, for attacks that train their own references."""

from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch

from leakmeter.models.language.local import LocalLanguageModel
from leakmeter.models.language.network import encode_windows
from leakmeter.models.language.passage import Passage
from leakmeter.models.networks.devices import use_onednn_matmul
from leakmeter.models.networks.state import fork_torch_rng

# Above this, gradients and optimizer states would need several times the memory of the audit.
MAX_LANGUAGE_FULL_TUNING_PARAMETERS = 500_000_000
LOSS_IGNORE_INDEX = -100


def fine_tune_language_model(
    base_model: LocalLanguageModel,
    passages: Sequence[Passage],
    seed: int,
    epochs: int = 2,
    learning_rate: float = 5e-5,
) -> LocalLanguageModel:
    """Train a copy of `base_model` with AdamW on the scored tokens.

    A model with more than `MAX_LANGUAGE_FULL_TUNING_PARAMETERS` parameters trains a LoRA adapter.

    Args:
        base_model: The model to copy. It is not modified.
        passages: The training texts.
        seed: The seed of the shuffling, dropout and adapter initialization.
        epochs: The number of passes over `passages`.
        learning_rate: The rate for full fine-tuning. LoRA uses four times this rate.

    Returns:
        The fine-tuned copy, in evaluation mode.

    Raises:
        InputError: If `base_model` has offloaded weights.
    """
    rng = np.random.default_rng(seed)
    windows = encode_windows(base_model.tokenizer, passages, base_model.context_length)
    with (
        fork_torch_rng(seed),
        torch.enable_grad(),
        use_onednn_matmul(base_model.network.device, base_model.network.module.parameters()),
    ):
        module = base_model.copy_module_for_training()
        if module.num_parameters() > MAX_LANGUAGE_FULL_TUNING_PARAMETERS:
            import peft

            module = peft.get_peft_model(module, peft.LoraConfig(target_modules="all-linear"))
            learning_rate *= 4
        else:
            module.float().requires_grad_()
        tuned = base_model.clone_with_module(module.train())
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, learning_rate, fused=True)
        for _ in range(epochs):
            shuffled = [windows[index] for index in rng.permutation(len(windows))]
            for batch in batched(shuffled, 8, strict=False):
                max_length = max(len(window.token_ids) for window in batch)
                micro_batch_size = max(1, base_model.batch_tokens // max_length)
                for micro_batch in batched(batch, micro_batch_size, strict=False):
                    ids = tuned.network.pad_batch([window.token_ids for window in micro_batch])
                    labels = torch.full_like(ids, LOSS_IGNORE_INDEX)
                    for row, window in enumerate(micro_batch):
                        labels[row, window.scored_indices] = ids[row, window.scored_indices]
                    outputs = module(
                        input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels
                    )
                    (outputs.loss * len(micro_batch) / len(batch)).backward()
                torch.nn.utils.clip_grad_norm_(weights, 1)
                optimizer.step()
                optimizer.zero_grad()
    module.eval()
    return tuned
