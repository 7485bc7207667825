"""A causal network split into body and head, and the batches of token windows that it runs.

Logits are computed only where needed, and each batch is sized to fit in memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from leakmeter.errors import InputError
from leakmeter.models.language.passage import Passage
from leakmeter.models.networks.devices import get_execution_device, use_onednn_matmul
from leakmeter.models.networks.state import use_module_mode

DEFAULT_BATCH_TOKENS_BY_DEVICE = {"cpu": 1024, "other": 16_384}


class CausalNetwork:
    """A Hugging Face model, or the base of a PEFT model if `is_adapter_enabled` is false."""

    def __init__(self, module: Any, *, is_adapter_enabled: bool = True) -> None:
        self.module, self.is_adapter_enabled = module, is_adapter_enabled
        self.device = get_execution_device(module.get_input_embeddings())
        self.vocabulary_size = int(module.get_input_embeddings().weight.shape[0])

    def __reduce__(self) -> tuple[Any, ...]:
        # `__init__` runs again on unpickling, since the module may be on another device by then.
        return partial(CausalNetwork, is_adapter_enabled=self.is_adapter_enabled), (self.module,)

    @contextmanager
    def enter_inference_mode(self) -> Iterator[None]:
        """Disable gradients, dropout and, if requested, the adapter. Restore them on exit."""
        with (
            torch.no_grad(),
            use_onednn_matmul(self.device, self.module.parameters()),
            use_module_mode(self.module),
            ExitStack() as stack,
        ):
            if not self.is_adapter_enabled and hasattr(self.module, "disable_adapter"):
                stack.enter_context(self.module.disable_adapter())
            elif not self.is_adapter_enabled:  # An adapter that transformers loaded itself.
                for weight in self.module.parameters():
                    stack.callback(weight.requires_grad_, weight.requires_grad)
                self.module.disable_adapters()
                stack.callback(self.module.enable_adapters)
            yield

    def to_input_tensor(self, ids: np.ndarray) -> torch.Tensor:
        """Return `ids` on the device, with 0 for ids that only another model's tokenizer has."""
        return torch.from_numpy(np.where(ids < self.vocabulary_size, ids, 0)).to(self.device)

    def pad_batch(self, rows: Sequence[np.ndarray]) -> torch.Tensor:
        """Return `rows` padded on the right, which needs no mask in a causal model."""
        return pad_sequence([self.to_input_tensor(ids) for ids in rows], batch_first=True)

    def compute_hidden_states(self, ids: torch.Tensor, **inputs: Any) -> tuple[torch.Tensor, Any]:
        """Return the head's input at each position, and the model's outputs without logits."""
        head_inputs = []

        def capture_head_input(hidden: torch.Tensor) -> torch.Tensor:
            head_inputs.append(hidden.to(self.device))
            return hidden[:, :0]

        inputs = {"attention_mask": torch.ones_like(ids), "use_cache": False} | inputs
        with self.enter_inference_mode(), self._intercept_head_input(capture_head_input):
            outputs = self.module(input_ids=ids, **inputs)
        return head_inputs[0][:, -ids.shape[1] :], outputs  # Prompt tuning adds positions in front.

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return float32 logits for rows of `hidden`, on `device`. Callers may overwrite them."""
        if self._linear_head_parameters is not None:
            with use_onednn_matmul(self.device, self._linear_head_parameters[:1]):
                return torch.nn.functional.linear(hidden.float(), *self._linear_head_parameters)
        return self._run_model_head(hidden)

    def _run_model_head(self, hidden: torch.Tensor) -> torch.Tensor:
        """Inject `hidden` into a one-token pass, to apply the model's own logit transformations."""
        dummy_ids = torch.zeros((1, 1), dtype=torch.long, device=self.device)
        with self.enter_inference_mode(), self._intercept_head_input(lambda _: hidden[None]):
            outputs = self.module(
                input_ids=dummy_ids, attention_mask=torch.ones_like(dummy_ids), use_cache=False
            )
        return outputs.logits[0].float().to(self.device)

    @cached_property
    def _linear_head_parameters(self) -> tuple[torch.Tensor, torch.Tensor | None] | None:
        """The head's float32 weight and bias, or None if logits are capped, scaled or adapted."""
        layer = self.module.get_output_embeddings()
        if type(layer) is not torch.nn.Linear or layer.weight.device != self.device:
            return None
        test_input = torch.linspace(-10, 10, layer.in_features)[None].to(layer.weight)
        with torch.no_grad():
            if not torch.allclose(
                layer(test_input).float(), self._run_model_head(test_input), atol=1e-4
            ):
                return None
        return (
            layer.weight.detach().float(),
            None if layer.bias is None else layer.bias.detach().float(),
        )

    def _intercept_head_input(
        self, transform: Callable[[torch.Tensor], torch.Tensor]
    ) -> AbstractContextManager[Any]:
        """Apply `transform` to the head's input, until the returned context exits."""
        if (layer := self.module.get_output_embeddings()) is None:
            raise InputError(
                "The model has no language modeling head. Load it with AutoModelForCausalLM.",
                code="missing-lm-head",
            )
        return layer.register_forward_pre_hook(lambda _, args: transform(args[0]))


@dataclass(frozen=True)
class TokenWindow:
    """The tokens of one forward pass over part of a passage.

    Attributes:
        passage_index: The index of the passage.
        token_ids: The tokens.
        scored_indices: The indices in `token_ids` that this window scores. Never 0.
        offsets: The start and end of each scored token in the passage, in characters.
    """

    passage_index: int
    token_ids: np.ndarray
    scored_indices: np.ndarray
    offsets: np.ndarray


def encode_windows(
    tokenizer: Any, passages: Sequence[Passage], context_length: int
) -> list[TokenWindow]:
    """Tokenize passages, and split them into windows so that each scored token is scored once.

    Windows of a long passage advance by half of `context_length`, so that each token after the
    first window has at least that much context.

    Args:
        tokenizer: A fast tokenizer.
        passages: The passages to split.
        context_length: The maximum number of tokens in a window.

    Returns:
        The windows of all passages, in order.
    """
    windows = []
    for passage_index, passage in enumerate(passages):
        encoding = tokenizer(
            passage.text,
            add_special_tokens=not passage.has_chat_template,
            return_offsets_mapping=True,
            verbose=False,
        )
        ids = np.array(encoding["input_ids"], dtype=np.int64)
        offsets = np.array(encoding["offset_mapping"], dtype=np.int32).reshape(-1, 2)
        scored_indices = np.flatnonzero(passage.compute_scored_mask(*offsets.T))
        next_index = 1
        for start in range(0, max(1, len(ids) - context_length // 2), context_length // 2):
            indices = scored_indices[
                (scored_indices >= next_index) & (scored_indices < start + context_length)
            ]
            if len(indices):
                windows.append(
                    TokenWindow(
                        passage_index,
                        ids[start : indices[-1] + 1],
                        indices - start,
                        offsets[indices],
                    )
                )
            next_index = start + context_length
    return windows


class InferenceRunner:
    """A causal network with its tokenizer and its batching limits.

    Attributes:
        context_length: The maximum number of tokens in a window.
        batch_tokens: The maximum number of tokens in a batch. It is lowered if memory runs out.
        query_count: The number of passages processed so far.
    """

    def __init__(
        self,
        module: Any,
        tokenizer: Any,
        description: str,
        context_length: int | None = None,
        batch_tokens: int | None = None,
    ) -> None:
        self.network = CausalNetwork(module)
        self.tokenizer, self.description = tokenizer, description
        max_positions = getattr(module.config.get_text_config(), "max_position_embeddings", None)
        context_length = context_length or 4096
        self.context_length = min(context_length, max_positions or context_length)
        self.batch_tokens = batch_tokens or DEFAULT_BATCH_TOKENS_BY_DEVICE.get(
            self.network.device.type, DEFAULT_BATCH_TOKENS_BY_DEVICE["other"]
        )
        self.query_count = 0
        if tokenizer.vocab_size > self.network.vocabulary_size:
            raise InputError(
                f"The tokenizer has {tokenizer.vocab_size:,} tokens, but {description} has only "
                f"{self.network.vocabulary_size:,}. Give the model's own with --tokenizer.",
                code="tokenizer-mismatch",
            )

    def build_windows(self, passages: Sequence[Passage]) -> list[TokenWindow]:
        """Return the windows of `passages`, and add the passages to `query_count`."""
        self.query_count += len(passages)
        return encode_windows(self.tokenizer, passages, self.context_length)

    def run_in_batches[Result](
        self, lengths: Sequence[int], run_batch: Callable[[list[int]], Sequence[Result]]
    ) -> list[Result]:
        """Process items in batches, and halve the batch size whenever memory runs out.

        A batch has at most `batch_tokens` tokens after padding, or else a single item. The longest
        items run first, since grouping similar lengths minimizes the padding.

        Args:
            lengths: The token count of each item.
            run_batch: Takes the indices of a batch, and returns one result per index.

        Returns:
            The results, in the order of `lengths`.

        Raises:
            InputError: If a single item does not fit in memory.
        """
        results: dict[int, Result] = {}
        pending = np.argsort(np.negative(lengths), kind="stable").tolist()
        while pending:
            padded_length = lengths[pending[0]]
            indices = pending[: max(1, self.batch_tokens // padded_length)]
            try:
                results.update(zip(indices, run_batch(indices), strict=True))
            except RuntimeError as error:
                # CUDA, MPS and the CPU share no exception class for running out of memory.
                if not any(text in str(error) for text in ("out of memory", "can't allocate")):
                    raise
                if len(indices) == 1:
                    raise InputError(
                        "A single text does not fit in memory. Lower --window, or use "
                        "--dtype bfloat16.",
                        code="out-of-memory",
                    ) from None
                self.batch_tokens = len(indices) * padded_length // 2
            else:
                del pending[: len(indices)]
        return [results[index] for index in range(len(lengths))]
