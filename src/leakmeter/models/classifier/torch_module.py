"""The adapter for torch modules. It is imported lazily, so the base install needs no torch."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from leakmeter.data.dataset import Features, InputSchema, count_rows, select_rows, to_dense
from leakmeter.errors import wrap_errors
from leakmeter.models.base import Predictions
from leakmeter.models.classifier.function import (
    flatten_outputs,
    select_output_by_labels,
    select_output_without_labels,
)
from leakmeter.models.networks.state import use_module_mode

MAX_TORCH_BATCH_ELEMENTS = 500_000


class TorchModuleTarget:
    """A `Target` for a module that maps a batch of inputs to logits, probabilities or values.

    If `device` is given, a copy of the module is moved there, and the user's module is unchanged.
    """

    def __init__(self, module: Any, device: str | None = None) -> None:
        if device is not None:
            with wrap_errors(
                f"The model cannot be moved to {device!r}",
                "Try --device cpu.",
                code="unusable-device",
            ):
                module = copy.deepcopy(module).to(device)
        self._module = module
        self._output_path: str | None = None
        self._parameter = next(module.parameters(), torch.zeros(0))
        self.description = f"torch {type(module).__name__}"
        first_layer = module[0] if isinstance(module, torch.nn.Sequential) else module
        self.schema = InputSchema("array", feature_count=getattr(first_layer, "in_features", None))

    def select_output(self, features: Features, labels: np.ndarray) -> None:
        """Select the output that predicts `labels`, unless one is already selected."""
        if self._output_path is None:
            self._output_path = select_output_by_labels(
                lambda rows: self._run_batches(rows, self._compute_outputs), features, labels
            )

    def answer(self, features: Features) -> Predictions:
        outputs = self._run_batches(features, lambda batch: {"": self._compute_prediction(batch)})
        return Predictions(outputs[""].astype(float))

    def compute_logits_or_gradients(
        self, rows: np.ndarray, score_weights: np.ndarray | None
    ) -> np.ndarray:
        """Return the logits of `rows`, or the gradient of their sum weighted by `score_weights`."""
        batch = torch.tensor(rows, dtype=self._parameter.dtype, requires_grad=True)
        with use_module_mode(self._module):
            output = self._compute_prediction(batch).cpu()
        if output.min() >= 0 and output.max() <= 1:
            output = output.clamp(1e-30).log() if output.shape[1] > 1 else output.logit(1e-7)
        output = (
            torch.hstack([torch.zeros_like(output), output]) if output.shape[1] == 1 else output
        )
        if score_weights is not None:
            output = torch.autograd.grad(
                output, batch, torch.tensor(score_weights, dtype=output.dtype)
            )[0]
        return output.detach().double().numpy().reshape(len(rows), -1)

    def _run_batches(
        self, features: Features, run_batch: Callable[[Any], dict[str, Any]]
    ) -> dict[str, np.ndarray]:
        """Concatenate, by path, the tensors that `run_batch` returns for every batch."""
        batch_size = int(np.clip(MAX_TORCH_BATCH_ELEMENTS // np.prod(features.shape[1:]), 1, 4096))
        results = []
        with use_module_mode(self._module), torch.no_grad():
            for start in range(0, count_rows(features), batch_size):
                outputs = run_batch(
                    self._to_tensor(select_rows(features, slice(start, start + batch_size)))
                )
                results.append({path: _to_array(tensor) for path, tensor in outputs.items()})
        paths = [path for path in results[0] if all(path in result for result in results)]
        return {path: np.concatenate([result[path] for result in results]) for path in paths}

    def _to_tensor(self, features: Features) -> Any:
        batch = torch.tensor(np.array(to_dense(features)))
        has_embedding = any(
            "Embedding" in type(module).__name__ for module in self._module.modules()
        )
        # Bytes may be pixels that the module scales itself, so they are cast but not scaled.
        return (
            batch.to(self._parameter.dtype)
            if batch.is_floating_point() or not has_embedding
            else batch
        )

    def _compute_outputs(self, batch: Any) -> dict[str, Any]:
        outputs = flatten_outputs(self._module(batch.to(self._parameter.device)), len(batch))
        return {path: tensor.reshape(len(batch), -1) for path, tensor in outputs.items()}

    def _compute_prediction(self, batch: Any) -> Any:
        outputs = self._compute_outputs(batch)
        return outputs[self._output_path or select_output_without_labels(outputs)]


def _to_array(tensor: Any) -> np.ndarray:
    tensor = torch.as_tensor(tensor).cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
