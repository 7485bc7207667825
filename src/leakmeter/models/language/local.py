"""The `LanguageModel` adapter for a local Hugging Face causal model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from leakmeter.models.language import prefix_cache, scoring
from leakmeter.models.language.base import ModelCapability, SamplingConfig
from leakmeter.models.language.network import CausalNetwork, InferenceRunner, encode_windows
from leakmeter.models.language.passage import GenerationPrompt, Passage
from leakmeter.models.networks.devices import copy_network_for_training, has_offloaded_weights
from leakmeter.models.networks.state import compute_weights_fingerprint, fork_torch_rng
from leakmeter.models.token_scores import TokenScores

# A generation step processes one token per text, so a batch holds more texts than in scoring.
GENERATION_BATCH_MULTIPLIER = 8

# These subtract the initial adapter from the base weights (peft/tuners/lora/layer.py).
BASE_REWRITING_INITIALIZATIONS = ("pissa", "olora", "corda", "astra", "lora_ga", "loftq")


class LocalLanguageModel(InferenceRunner):
    """A `LanguageModel` backed by a Hugging Face causal model and its tokenizer."""

    capabilities: frozenset[ModelCapability] = frozenset(
        {"generation", "log-probs", "top-token", "weights"}
    )

    @property
    def rewritten_base_name(self) -> str | None:
        """The name of the original base model if an adapter modified its weights, or else None.

        The name is empty if the base model was not loaded from a directory or from the Hub.
        """
        for config in (getattr(self.network.module, "peft_config", None) or {}).values():
            initialization = str(getattr(config, "init_lora_weights", "")).lower()
            trains_biases = getattr(config, "bias", "none") != "none"
            if initialization.startswith(BASE_REWRITING_INITIALIZATIONS) or trains_biases:
                return str(config.base_model_name_or_path or self.network.module.name_or_path or "")
        return None

    def get_base_model(self) -> LocalLanguageModel | None:
        """Return a view of a PEFT model with its adapter disabled, or None for other models."""
        module = self.network.module
        if not getattr(module, "peft_config", None):
            return None
        base_model = self.clone_with_module(module)
        base_model.description = f"{self.description} without its adapter"
        base_model.network = CausalNetwork(module, is_adapter_enabled=False)
        return base_model

    def clone_with_module(self, module: Any) -> LocalLanguageModel:
        """Return a model for `module` with the same tokenizer, context length and batch size."""
        return LocalLanguageModel(
            module, self.tokenizer, "a copy", self.context_length, self.batch_tokens
        )

    @property
    def is_offloaded(self) -> bool:
        """Whether accelerate loads some weights for each forward pass."""
        return has_offloaded_weights(self.network.module)

    def copy_module_for_training(self) -> Any:
        """Return a deep copy of the module, with a PEFT adapter merged, or removed if disabled."""
        module = copy_network_for_training(self.network.module)
        if hasattr(module, "unload"):
            return module.merge_and_unload() if self.network.is_adapter_enabled else module.unload()
        if not self.network.is_adapter_enabled:
            module.disable_adapters()
        return module

    @cached_property
    def fingerprint(self) -> str:
        network = self.network
        adapter_attributes = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
        layers = (module for module in network.module.modules() if hasattr(module, "base_layer"))
        adapters = [[getattr(layer, name, None) for name in adapter_attributes] for layer in layers]
        if hasattr(network.module, "unload"):  # Prompt tuning adapts no layer.
            adapters.append([network.module.active_adapter])
        self.tokenizer("")  # A call resets the padding and truncation that the tokenizer stores.
        state = [
            network.module.config.to_dict() | {"_name_or_path": None},
            adapters,
            network.is_adapter_enabled,
            network.device.type,
            self.context_length,
        ]
        settings = [state, transformers.__version__, self.tokenizer.backend_tokenizer.to_str()]
        return compute_weights_fingerprint(network.module, repr(settings))

    def shares_vocabulary(self, other: LocalLanguageModel) -> bool:
        """Return whether over 95% of the tokens have the same id, which allows for added tokens."""
        first, second = self.tokenizer.get_vocab(), other.tokenizer.get_vocab()
        return len(first.items() & second.items()) > 0.95 * max(len(first), len(second))

    def score_tokens(self, passages: Sequence[Passage]) -> TokenScores:
        return scoring.compute_token_scores([self], passages)[0]

    def score_tokens_with_reference(
        self, reference: LocalLanguageModel, passages: Sequence[Passage]
    ) -> list[TokenScores]:
        """Score with both models at once, which also gives the divergence between them."""
        return scoring.compute_token_scores([self, reference], passages)

    def likelihoods(
        self,
        passages: Sequence[Passage],
        shared_prefix: Passage | None = None,
        *,
        return_sum: bool = False,
    ) -> np.ndarray:
        windows = self.build_windows(passages)
        prefix_windows = []
        if shared_prefix is not None and self._supports_prefix_cache:
            prefix = replace(shared_prefix, spans=((0, len(shared_prefix.text)),))
            prefix_windows = encode_windows(self.tokenizer, [prefix], self.context_length)
        if len(prefix_windows) == 1:
            log_probs = prefix_cache.compute_log_probs_with_prefix_cache(
                self, prefix_windows[0].token_ids, windows
            )
        else:
            log_probs = scoring.compute_window_log_probs(self, windows)
        return scoring.aggregate_window_log_probs(
            windows, log_probs, len(passages), return_sum=return_sum
        )

    @cached_property
    def _supports_prefix_cache(self) -> bool:
        return prefix_cache.supports_prefix_cache(self)

    def compute_noisy_likelihoods(
        self, passages: Sequence[Passage], scale: float, seed: int
    ) -> np.ndarray:
        """Return each passage's mean log-probability, with embedding noise of `scale` times RMS."""
        windows = self.build_windows(passages)
        return scoring.aggregate_window_log_probs(
            windows, scoring.compute_window_log_probs(self, windows, scale, seed), len(passages)
        )

    def compute_attention_concentration(self, passages: Sequence[Passage]) -> np.ndarray:
        """Return one row per passage of `scoring.compute_attention_statistics`."""
        return np.stack(scoring.compute_attention_statistics(self, passages))

    def generate(
        self, generation_prompts: Sequence[GenerationPrompt], sampling: SamplingConfig
    ) -> list[list[str]]:
        """Continue each prompt, ignoring the penalties in the model's own generation config."""
        self.query_count += len(generation_prompts) * sampling.sample_count
        network, tokenizer = self.network, self.tokenizer
        max_new_tokens = min(sampling.max_tokens, self.context_length // 2)
        special_ids = (tokenizer.bos_token_id, tokenizer.eos_token_id, 0)
        start_id = next(token_id for token_id in special_ids if token_id is not None)
        encodings = [
            tokenizer(prompt.text, add_special_tokens=not prompt.has_chat_template, verbose=False)
            for prompt in generation_prompts
        ]
        prompt_ids = [
            encoding["input_ids"][max_new_tokens - self.context_length :] or [start_id]
            for encoding in encodings
            for _ in range(sampling.sample_count)
        ]
        sampling_options = {
            "top_k": 50,
            "top_p": 1.0,
            "temperature": float(sampling.temperature),
        }
        generation_config = transformers.GenerationConfig(
            max_new_tokens=max_new_tokens,
            do_sample=bool(sampling.temperature),
            num_beams=1,
            use_cache=True,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            eos_token_id=network.module.generation_config.eos_token_id,
            pad_token_id=start_id,
            **(sampling_options if sampling.temperature else {}),
        )

        def run_batch(indices: list[int]) -> list[str]:
            rows = [network.to_input_tensor(np.array(prompt_ids[index])) for index in indices]
            ids, mask = (
                pad_sequence(tensors, batch_first=True, padding_side="left")
                for tensors in (rows, [torch.ones_like(row) for row in rows])
            )
            output_ids = network.module.generate(
                input_ids=ids, attention_mask=mask, generation_config=generation_config
            )
            # The prompt's last token is decoded too, since it determines a leading space.
            tail_ids = output_ids[:, ids.shape[1] - 1 :]
            tails = tokenizer.batch_decode(tail_ids, skip_special_tokens=True)
            prefixes = tokenizer.batch_decode(tail_ids[:, :1], skip_special_tokens=True)
            return [tail[len(prefix) :] for tail, prefix in zip(tails, prefixes, strict=True)]

        lengths = [
            (len(ids) + max_new_tokens) // GENERATION_BATCH_MULTIPLIER + 1 for ids in prompt_ids
        ]
        with network.enter_inference_mode(), fork_torch_rng(sampling.seed):
            texts = self.run_in_batches(lengths, run_batch)
        return [list(samples) for samples in batched(texts, sampling.sample_count, strict=True)]
