"""The adapter for ONNX files, which runs them with ONNX Runtime."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pandas as pd

from leakmeter.data.dataset import (
    Features,
    InputSchema,
    count_rows,
    is_text_array,
    select_rows,
    to_dense,
)
from leakmeter.errors import InputError
from leakmeter.models.base import Predictions, predict_in_chunks
from leakmeter.models.classifier.function import (
    select_output_by_labels,
    select_output_without_labels,
)

ONNX_TO_NUMPY_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
PASS_THROUGH_OPERATORS = ("Identity", "Cast", "Reshape")


class OnnxTarget:
    """A `Target` for a graph with one input for all features, or one input per named column."""

    description = "ONNX model"

    def __init__(self, path: Path) -> None:
        session_options = onnxruntime.SessionOptions()
        session_options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(
            path, session_options, ["CPUExecutionProvider"]
        )
        self._inputs = self._session.get_inputs()
        graph = onnx.load(path, load_external_data=False).graph
        outputs = [
            output for output in self._session.get_outputs() if output.name != "class_labels"
        ]
        float_outputs = [
            output.name for output in outputs if "float" in output.type or "double" in output.type
        ]
        self._label_output = next(
            (output.name for output in outputs if output.name not in float_outputs), None
        )
        self._candidate_outputs = float_outputs or [outputs[0].name]
        is_unambiguous = len(float_outputs) == 1 or (
            self._label_output and _are_class_columns(graph, float_outputs)
        )
        self._selected_outputs: list[str] | None = float_outputs if is_unambiguous else None
        self.schema = self._read_schema(graph.node, _trace_classes(graph, self._label_output))

    def _read_schema(self, nodes: Any, classes: list[Any] | None) -> InputSchema:
        operators = {node.op_type for node in nodes}
        output_fields: dict[str, Any] = {
            "classes": classes,
            "is_regression": (
                True
                if not self._label_output and any("Regressor" in operator for operator in operators)
                else None
            ),
        }
        string_inputs = [spec.name for spec in self._inputs if spec.type == "tensor(string)"]
        vectorizes_text = "TfIdfVectorizer" in operators
        if len(self._inputs) == 1:
            if string_inputs:
                return InputSchema("text" if vectorizes_text else "any", **output_fields)
            shape = self._inputs[0].shape
            has_fixed_width = len(shape) == 2 and isinstance(shape[1], int)
            return InputSchema(
                "array", feature_count=shape[1] if has_fixed_width else None, **output_fields
            )
        names = [spec.name for spec in self._inputs]
        # Which encoder reads which input is not traced, so all string inputs share categories.
        categories = (
            []
            if vectorizes_text
            else _list_attribute_values(nodes, ("cats_strings", "keys_strings"))
        )
        return InputSchema(
            "table",
            names,
            numeric_columns=frozenset(names) - set(string_inputs),
            categories={name: categories for name in string_inputs if categories},
            **output_fields,
        )

    def select_output(self, features: Features, labels: np.ndarray) -> None:
        """Select the output that predicts `labels`, unless one is already selected."""
        if self._selected_outputs is None:
            path = select_output_by_labels(self._run_candidates, features, labels)
            self._selected_outputs = [path.removeprefix("output.")]

    def _run_candidates(self, features: Features) -> dict[str, np.ndarray]:
        return {
            f"output.{name}": self._run_batches([name], features)
            for name in self._candidate_outputs
        }

    def answer(self, features: Features) -> Predictions:
        classes = self.schema.class_array
        if self._selected_outputs is None:
            path = select_output_without_labels(
                self._run_candidates(select_rows(features, slice(1)))
            )
            self._selected_outputs = [path.removeprefix("output.")]
        values = predict_in_chunks(partial(self._run_batches, self._selected_outputs), features)
        has_label_output = self._label_output not in (None, *self._selected_outputs)
        if not (classes is not None and has_label_output and values.min() < -1e-5):
            return Predictions(values, "values" if self.schema.is_regression else None, classes)
        # An exported SVM has margins with the sign reversed, or one for each pair of classes.
        labels = predict_in_chunks(partial(self._run_batches, [self._label_output]), features)
        for scores in [values, -values] if values.shape[1:] == classes.shape else []:
            if np.mean(classes[scores.argmax(axis=1)] == labels) > 0.95:
                return Predictions(scores, "scores", classes)
        return Predictions(labels, "labels", classes)

    def _run_batches(self, output_names: list[Any], features: Features) -> np.ndarray:
        row_count, batch_size = count_rows(features), self._inputs[0].shape[0]
        if not isinstance(batch_size, int):
            return self._run_session(output_names, features)
        # A graph exported with a fixed batch size needs its last batch padded.
        batches = (
            select_rows(features, np.arange(start, start + batch_size).clip(max=row_count - 1))
            for start in range(0, row_count, batch_size)
        )
        outputs = np.concatenate([self._run_session(output_names, batch) for batch in batches])
        return outputs[:row_count]

    def _run_session(self, output_names: list[str], features: Features) -> np.ndarray:
        features = to_dense(features)
        if len(self._inputs) > 1 and not isinstance(features, pd.DataFrame):
            raise InputError(
                "The ONNX model has several inputs. Give a table of named columns.",
                code="named-columns-required",
            )
        feed = {}
        for input_spec in self._inputs:
            values = features[input_spec.name] if len(self._inputs) > 1 else features
            type_name = input_spec.type.removeprefix("tensor(").removesuffix(")")
            if type_name == "string" and not is_text_array(values):
                values = pd.DataFrame(values).fillna("").astype("str")
            array = np.asarray(values, dtype=ONNX_TO_NUMPY_DTYPES.get(type_name, type_name))
            if array.ndim != len(input_spec.shape):
                row_shape = [
                    length if isinstance(length, int) else -1 for length in input_spec.shape[1:]
                ]
                array = array.reshape(len(array), *row_shape)
            feed[input_spec.name] = array
        outputs = self._session.run(output_names, feed)
        if isinstance(outputs[0], list):
            return pd.DataFrame(outputs[0])[self.schema.classes].to_numpy()
        return outputs[0] if len(outputs) == 1 else np.column_stack(outputs)


def _find_producer(graph: Any, output_name: str | None) -> Any:
    """Return the node that computes `output_name`, skipping pass-through nodes, or None."""
    node = next((node for node in graph.node if output_name in list(node.output)), None)
    if node is not None and node.op_type in PASS_THROUGH_OPERATORS:
        return _find_producer(graph, node.input[0])
    return node


def _are_class_columns(graph: Any, names: list[str]) -> bool:
    """Return whether the outputs are slices of one tensor, as with skl2onnx's `zipmap="columns"`.

    skl2onnx declares them in the order of the classes.
    """
    nodes = [_find_producer(graph, name) for name in names]
    are_slices = all(node is not None and node.op_type == "Slice" for node in nodes)
    return are_slices and len({node.input[0] for node in nodes}) == 1


def _trace_classes(graph: Any, label_output: str | None) -> list[Any] | None:
    """Return the classes of the node that produces the label.

    The nodes of an ensemble's inner models have classes too, but numbered from 0.
    """
    zip_map = next((node for node in graph.node if node.op_type == "ZipMap"), None)
    if (node := zip_map or _find_producer(graph, label_output)) is None:
        return None
    if node.op_type == "ArrayFeatureExtractor":  # It indexes the classes with an argmax.
        tensors = (tensor for tensor in graph.initializer if tensor.name == node.input[0])
        return next(
            (onnx.numpy_helper.to_array(tensor).ravel().tolist() for tensor in tensors), None
        )
    return _list_attribute_values([node], "classlabels_") or None


def _list_attribute_values(nodes: Any, prefix: str | tuple[str, ...]) -> list[Any]:
    return list(
        dict.fromkeys(
            value.decode() if isinstance(value, bytes) else value
            for node in nodes
            for attribute in node.attribute
            if attribute.name.startswith(prefix)
            for value in onnx.helper.get_attribute_value(attribute)
        )
    )
