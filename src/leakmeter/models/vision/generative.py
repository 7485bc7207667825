"""The adapter for models that generate text about an image: chat models and captioners."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import GenerationConfig, LogitsProcessorList

from leakmeter.errors import InputError, format_name_list
from leakmeter.models.token_scores import TokenScores
from leakmeter.models.vision.base import VisionModel, compute_layer_means, pad_and_concatenate

IMAGE_ENCODER_MODULE_NAMES = ("vision_tower", "vision_model", "visual", "image_encoder", "encoder")
MAX_SCORED_CAPTION_TOKENS = 512


class VisionLanguageModel(VisionModel):
    """A model that runs on one image at a time, and encodes each image only once."""

    def __init__(self, network: Any, processor: Any, description: str) -> None:
        super().__init__(network, processor, description)
        # Reversed, so that the first module with each name is kept.
        modules = {
            name.rpartition(".")[2]: module for name, module in reversed([*network.named_modules()])
        }
        encoders = [modules[name] for name in IMAGE_ENCODER_MODULE_NAMES if name in modules]
        if not encoders:
            raise InputError(
                f"{description} has no image encoder: no module has one of the names "
                f"{format_name_list(IMAGE_ENCODER_MODULE_NAMES)}.",
                code="missing-image-encoder",
            )
        self.image_encoder = encoders[0]
        self.tokenizer = processor.tokenizer
        self.supports_prompts = bool(getattr(processor, "chat_template", None))

    def is_truncated(self, response: str) -> bool:
        """Return whether only a prefix of `response` is scored."""
        return len(self.tokenizer(response, verbose=False)["input_ids"]) > MAX_SCORED_CAPTION_TOKENS

    def render_chat(self, prompt: str, response: str | None = None) -> str:
        """Return the user's turn with an image, and any `response`, in the chat template."""
        turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
        if response:
            turns.append({"role": "assistant", "content": [{"type": "text", "text": response}]})
        return self.processor.apply_chat_template(turns, add_generation_prompt=not response)

    @contextmanager
    def condition_on_image(
        self, image: Image.Image, prompt: str, *, training: bool = False
    ) -> Iterator[ImageConditionedModel]:
        """Prepare an image, and have the image encoder reuse its first output within the context.

        Args:
            image: The image.
            prompt: The user's turn. It is ignored unless `supports_prompts` is true.
            training: Whether to use training mode and track gradients.

        Yields:
            The model for this image and prompt. It is valid only within the context.
        """
        if self.supports_prompts:
            text, bos_token = self.render_chat(prompt), self.tokenizer.bos_token
            inputs = self.processor(
                images=[[image]],
                text=[text],
                add_special_tokens=not (bos_token and text.startswith(bos_token)),
                return_tensors="pt",
            )
        else:
            inputs = self.processor.image_processor(image, do_convert_rgb=True, return_tensors="pt")
        conditioned = ImageConditionedModel(self, self.move_inputs_to_device(inputs), prompt)
        encode = self.image_encoder.forward
        previous_patch = vars(self.image_encoder).get("forward")  # accelerate patches it too.

        @wraps(encode)
        def encode_once(*args: Any, **kwargs: Any) -> Any:
            batch_size = len(next(filter(torch.is_tensor, (*args, *kwargs.values()))))
            if not conditioned.encoder_cache:
                self.encoded_image_count += 1
                with torch.no_grad():
                    conditioned.encoder_cache = (
                        encode(*args, **kwargs | {"output_hidden_states": True}),
                        batch_size,
                    )
            output, cached_batch_size = conditioned.encoder_cache
            return _repeat_output(output, batch_size // cached_batch_size)

        self.image_encoder.forward = encode_once
        try:
            with self.enter_forward_context(training=training):
                yield conditioned
        finally:
            del self.image_encoder.forward
            if previous_patch:
                vars(self.image_encoder)["forward"] = previous_patch


@dataclass
class ImageConditionedModel:
    """A `TokenScorer` and a generator of responses to one image and prompt.

    Attributes:
        model: The model that runs.
        inputs: The image and the prompt, as the tensors that the network takes.
        prompt: The prompt, before the chat template is applied.
        encoder_cache: Once the image encoder has run, its output and the batch size of its input.
    """

    model: VisionLanguageModel
    inputs: dict[str, Any]
    prompt: str
    encoder_cache: tuple[Any, ...] = ()

    def score_tokens(self, responses: Sequence[str]) -> TokenScores:
        """Return `log_p` and `states` for each caption or assistant's turn in `responses`."""
        log_probs, states = zip(*map(self.run_forward_pass, responses), strict=True)
        return TokenScores(
            {
                "counts": np.array([len(log_p) for log_p in log_probs]),
                "log_p": torch.cat(log_probs).cpu().numpy(),
                "states": np.stack(states),
            }
        )

    def run_forward_pass(self, response: str) -> tuple[torch.Tensor, np.ndarray]:
        """Score the first `MAX_SCORED_CAPTION_TOKENS` tokens of `response`.

        Returns:
            Each token's log-probability, with gradients in training; and the layer means of the
            image encoder followed by those of the text decoder.
        """
        inputs, token_ids = self._append_response(response)
        outputs = self.model.network(**inputs, output_hidden_states=True)
        shift = 0 if self.model.network.config.is_encoder_decoder else 1
        positions = slice(-len(token_ids) - shift, -shift or None)
        log_p = outputs.logits[0, positions].float().log_softmax(1).gather(1, token_ids[:, None])
        with torch.no_grad():
            text_states = outputs.get("decoder_hidden_states") or outputs.get("hidden_states")
            image_output = self.encoder_cache[0]
            image_states = image_output.get("hidden_states") or [image_output.last_hidden_state]
            means = [compute_layer_means(image_states).mean(axis=0, keepdims=True)]
            if text_states:
                means.append(compute_layer_means([layer[:, positions] for layer in text_states]))
        return log_p[:, 0], pad_and_concatenate(means)[0]

    def _append_response(self, response: str) -> tuple[dict[str, Any], Any]:
        """Return the network's inputs with `response` added, and the ids of the scored tokens."""
        inputs, tokenizer = self.inputs, self.model.tokenizer
        if self.model.supports_prompts:
            full_text = self.model.render_chat(self.prompt, response)
            prefix = self.model.render_chat(self.prompt)
            suffix = (
                full_text[len(prefix) :].rstrip("\n") if full_text.startswith(prefix) else response
            )
            ids = tokenizer(suffix, add_special_tokens=False)["input_ids"]
        else:
            ids = tokenizer(response)["input_ids"]
        ids = torch.tensor(ids[:MAX_SCORED_CAPTION_TOKENS], device=self.model.device)
        if self.model.network.config.is_encoder_decoder:
            return inputs | {"labels": ids[None]}, ids
        if not self.model.supports_prompts:  # The first token only starts the caption.
            return inputs | {"input_ids": ids[None]}, ids[1:]
        suffix_inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        extended_inputs = {
            name: torch.cat(
                [value, suffix_inputs.get(name, torch.zeros_like(ids))[None].to(value)], 1
            )
            for name, value in inputs.items()
            if value.shape == inputs["input_ids"].shape
        }
        return inputs | extended_inputs, ids

    def generate_texts(
        self,
        temperatures: Sequence[float],
        max_tokens: int,
        rng: np.random.Generator,
    ) -> tuple[list[str], np.ndarray]:
        """Sample one text at each temperature, in one batch.

        Args:
            temperatures: The temperature of each text. 0 is greedy.
            max_tokens: The maximum length of each text.
            rng: The source of the sampling noise.

        Returns:
            The texts, and the Renyi entropy of order 1/2 at each step of the first text.
        """
        sampler = _GumbelSampler(torch.tensor(temperatures, device=self.model.device)[:, None], rng)
        if not self.encoder_cache:
            self.run_forward_pass("a")
        special_token_ids = {
            name: getattr(self.model.network.generation_config, name)
            for name in ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
        }
        generated_ids = self.model.network.generate(
            **self.inputs,
            generation_config=GenerationConfig(
                max_new_tokens=max_tokens,
                do_sample=True,
                num_beams=1,
                num_return_sequences=len(temperatures),
                repetition_penalty=1.0,
                no_repeat_ngram_size=0,
                use_cache=True,
                **special_token_ids,
            ),
            logits_processor=LogitsProcessorList([sampler]),
        )[:, -len(sampler.sampled_ids) :]
        # Once a text has ended, it is padded and no longer matches `sampled_ids`.
        length = int((generated_ids[0] == torch.cat(sampler.sampled_ids, 1)[0]).cumprod(0).sum())
        texts = self.model.tokenizer.batch_decode(generated_ids, skip_special_tokens=True)
        return [text.strip() for text in texts], np.array(sampler.entropies[: max(1, length)])


@dataclass
class _GumbelSampler:
    """A logits processor that samples each row at its own temperature, with noise from `rng`.

    Attributes:
        temperatures: A column with the temperature of each row.
        sampled_ids: A column of token ids for each step so far.
        entropies: The first row's Renyi entropy of order 1/2 at each step so far.
    """

    temperatures: torch.Tensor
    rng: np.random.Generator
    sampled_ids: list[torch.Tensor] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Return scores that leave only the sampled token of each row."""
        log_p = scores.float().log_softmax(1)
        self.entropies.append(2 * float((log_p[0] / 2).logsumexp(0)))
        noise = torch.from_numpy(self.rng.standard_exponential(scores.shape, np.float32)).to(log_p)
        perturbed = log_p - self.temperatures * noise.clamp(min=1e-30).log()
        self.sampled_ids.append(perturbed.argmax(1, keepdim=True))
        return torch.full_like(scores, -torch.inf).scatter(1, self.sampled_ids[-1], 0)


def _repeat_output(output: Any, count: int) -> Any:
    """Return a copy of an encoder's output, for a batch that repeats its image `count` times."""
    if torch.is_tensor(output):
        return output if count == 1 else output.repeat(count, *[1] * (output.ndim - 1))
    if isinstance(output, dict):
        return type(output)(
            **{name: _repeat_output(value, count) for name, value in output.items()}
        )
    if isinstance(output, tuple | list):
        return type(output)(_repeat_output(value, count) for value in output)
    return output
