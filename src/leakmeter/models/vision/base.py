"""The base class of image-text models, and the adapter for dual encoders."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from leakmeter.models.networks.devices import (
    get_execution_device,
    has_offloaded_weights,
    use_onednn_matmul,
)
from leakmeter.models.networks.loading import suppress_transformers_logging
from leakmeter.models.networks.state import (
    compute_weights_fingerprint,
    fork_torch_rng,
    use_module_mode,
)

PROBED_LAYER_COUNT = 4


class VisionModel:
    """A Hugging Face image-text network with its processor.

    Attributes:
        is_offloaded: Whether accelerate loads some weights for each forward pass.
        encoded_image_count: The number of images encoded so far.
    """

    def __init__(self, network: Any, processor: Any, description: str) -> None:
        self.network, self.processor, self.description = network, processor, description
        self.device = get_execution_device(network)
        self.is_offloaded = has_offloaded_weights(network)
        self.encoded_image_count = 0
        self._dtype = next(network.parameters()).dtype

    @cached_property
    def fingerprint(self) -> str:
        """The SHA-256 of the weights, config, preprocessing, chat template and device type."""
        settings = [
            self.network.config.to_dict() | {"_name_or_path": None},
            self.processor.image_processor.to_dict(),
            self.device.type,
        ]
        chat_template = getattr(self.processor, "chat_template", "")
        return compute_weights_fingerprint(self.network, repr([settings, chat_template]))

    def move_inputs_to_device(self, inputs: Any) -> dict[str, Any]:
        """Return the tensors in `inputs` on the network's device, with floats in its dtype."""
        return {
            name: value.to(self.device, self._dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
            if torch.is_tensor(value)
        }

    @contextmanager
    def enter_forward_context(self, *, training: bool = False) -> Iterator[None]:
        """Set the module mode and gradient tracking, and restore them and the RNG state on exit."""
        with (
            use_module_mode(self.network, training=training),
            torch.set_grad_enabled(training),
            fork_torch_rng(),
            suppress_transformers_logging(),
            use_onednn_matmul(self.device, self.network.parameters()),
        ):
            yield


def compute_layer_means(hidden_states: Sequence[Any], mask: Any = None) -> np.ndarray:
    """Average the hidden states of up to `PROBED_LAYER_COUNT` evenly spaced layers over positions.

    Args:
        hidden_states: One tensor per layer, starting with the embeddings.
        mask: The positions to include for each record, or None for all.

    Returns:
        An array of shape (records, layers, width + 1). Each layer's mean state is followed by the
        mean of its squared activations.
    """
    layer_indices = np.unique(
        np.linspace(0, len(hidden_states) - 1, PROBED_LAYER_COUNT + 1)[1:].round().astype(int)
    )
    means = []
    for layer in (hidden_states[index].float() for index in layer_indices):
        layer = layer.reshape(len(layer) if layer.ndim > 2 else 1, -1, layer.shape[-1])
        weights = torch.ones_like(layer[..., :1]) if mask is None else mask[..., None].float()
        features = torch.cat([layer, layer.square().mean(2, keepdim=True)], 2)
        means.append(((features * weights).sum(1) / weights.sum(1).clamp(min=1)).cpu().numpy())
    return pad_and_concatenate([mean[:, None] for mean in means])


def pad_and_concatenate(views: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate (records, views, width) arrays along axis 1, zero-padding the narrower ones."""
    width = max(view.shape[2] for view in views)
    return np.concatenate(
        [np.pad(view, ((0, 0), (0, 0), (0, width - view.shape[2]))) for view in views], axis=1
    )


class DualEncoder(VisionModel):
    """A model such as CLIP or SigLIP, which embeds images and texts in one space."""

    def embed_images(self, images: Sequence[Image.Image]) -> tuple[np.ndarray, np.ndarray]:
        """Return the unit-length embeddings of `images`, and the encoder's layer means."""
        self.encoded_image_count += len(images)
        inputs = self.processor.image_processor(
            list(images), do_convert_rgb=True, return_tensors="pt"
        )
        return self._run_encoder(self.network.get_image_features, inputs, None)

    def embed_texts(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the unit-length embeddings of `texts`, and the encoder's layer means."""
        config, tokenizer = self.network.config, self.processor.tokenizer

        inputs = tokenizer(
            list(texts),
            # SigLIP reads its last position, so it must be padded as it was in training.
            padding="max_length" if "siglip" in config.model_type else "longest",
            truncation=True,
            max_length=min(config.text_config.max_position_embeddings, tokenizer.model_max_length),
            return_tensors="pt",
        )
        inputs.pop("token_type_ids", None)
        mask = inputs.get("attention_mask", inputs["input_ids"] != tokenizer.pad_token_id)
        return self._run_encoder(self.network.get_text_features, inputs, mask)

    def _run_encoder(self, encode: Any, inputs: Any, mask: Any) -> tuple[np.ndarray, np.ndarray]:
        with self.enter_forward_context():
            outputs = encode(**self.move_inputs_to_device(inputs), output_hidden_states=True)
            embeddings = torch.nn.functional.normalize(outputs.pooler_output.float())
            mask = None if mask is None else mask.to(embeddings.device)
            return embeddings.cpu().numpy(), compute_layer_means(outputs.hidden_states, mask)
