"""The wire formats of the two standard prediction protocols.

KServe V2, or the Open Inference Protocol, is served by MLServer, KServe and Triton. MLflow's is
that of its scoring server from version 2.0.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict

import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError

from leakmeter.data.dataset import Features, InputSchema, count_rows
from leakmeter.errors import InputError
from leakmeter.models.serving.payloads import (
    WireFormat,
    convert_features_to_frame,
    convert_features_to_lists,
)
from leakmeter.runtime.http import RetryableRequestError

KSERVE_PREDICT_PROBA_OUTPUTS = {"outputs": [{"name": "predict_proba"}]}
MLFLOW_PREDICT_PROBA_PARAMS = {"params": {"predict_method": "predict_proba"}}
"""The parameter of model wrappers that follow MLflow's guide. Other models ignore it."""
_KSERVE_DATATYPES_BY_KIND = {"b": "BOOL", "i": "INT64", "u": "INT64", "f": "FP64"}

type _RequestEncoder = Callable[[Features], dict[str, Any]]


class TensorSpec(TypedDict):
    """An input that a KServe model declares. A length of -1 in `shape` is variable."""

    name: str
    datatype: str
    shape: list[int]


def parse_kserve_inputs(metadata: Any) -> list[TensorSpec]:
    """Return the inputs in a model's metadata. MLServer declares none unless configured to."""
    try:
        return TypeAdapter(list[TensorSpec]).validate_python(metadata["inputs"])
    except ValidationError, KeyError, TypeError:
        return []


def infer_kserve_schema(specs: list[TensorSpec]) -> InputSchema:
    """Return the columns or the feature count that the declared inputs imply."""
    if len(specs) > 1:
        numeric_columns = frozenset(
            spec["name"] for spec in specs if spec["datatype"] not in ("BYTES", "BOOL")
        )
        return InputSchema(
            "table", [spec["name"] for spec in specs], numeric_columns=numeric_columns
        )
    if specs and specs[0]["datatype"] != "BYTES":
        shape = specs[0]["shape"]
        return InputSchema(
            "array", feature_count=shape[1] if len(shape) == 2 and shape[1] > 0 else None
        )
    return InputSchema()


def list_kserve_formats(specs: list[TensorSpec], features: Features) -> list[WireFormat]:
    """Return the formats to try, likeliest first: a tensor per column, or one for the batch."""
    encoders = [_encode_kserve_columns, _encode_kserve_batch]
    if len(specs) == 1 or not isinstance(features, pd.DataFrame):
        encoders = [_encode_kserve_batch]
    elif specs or not _is_numeric(features):
        encoders = [_encode_kserve_columns]
    return [
        _build_wire_format(
            "/infer",
            partial(encode, specs),
            _decode_kserve_response,
            KSERVE_PREDICT_PROBA_OUTPUTS,
            'asks for the output "predict_proba"',
        )
        for encode in encoders
    ]


def list_mlflow_formats(
    features: Features, decode_response: Callable[[Any], Any] | None
) -> list[WireFormat]:
    """Return the table and tensor formats, with the one that matches `features` first.

    Args:
        features: A sample of the rows to send.
        decode_response: Selects the predictions in a response. None selects "predictions".
    """
    encoders = [_encode_mlflow_table, _encode_mlflow_tensor]
    return [
        _build_wire_format(
            "",
            encode,
            decode_response or _decode_mlflow_response,
            MLFLOW_PREDICT_PROBA_PARAMS,
            'sets the parameter predict_method to "predict_proba"',
        )
        for encode in (encoders if isinstance(features, pd.DataFrame) else encoders[::-1])
    ]


def _build_wire_format(
    path: str,
    encode: _RequestEncoder,
    decode: Callable[[Any], Any],
    probability_fields: dict[str, Any],
    probability_description: str,
) -> WireFormat:
    """Return a format whose `probability_format` adds `probability_fields` to the request."""
    probability_format = WireFormat(path, lambda rows: encode(rows) | probability_fields, decode)
    return WireFormat(path, encode, decode, probability_format, probability_description)


def _is_numeric(frame: pd.DataFrame) -> bool:
    return all(dtype.kind in "biuf" for dtype in frame.dtypes)


def _encode_kserve_tensor(
    name: str, datatype: str, shape: list[int], features: Features
) -> dict[str, Any]:
    data = np.array(convert_features_to_lists(features), dtype=object).ravel().tolist()
    tensor: dict[str, Any] = {"name": name, "shape": shape, "datatype": datatype, "data": data}
    if datatype == "BYTES":
        tensor["data"] = ["" if value is None else str(value) for value in data]
        # Otherwise MLServer passes bytes to the model, and they match none of its categories.
        tensor["parameters"] = {"content_type": "str"}
    elif "INT" in datatype:
        if any(value is None or value % 1 for value in data):
            raise InputError(
                f"The server's input {name!r} is {datatype}, so it takes only whole numbers and "
                "no missing values.",
                code="non-integer-tensor",
            )
        tensor["data"] = list(map(int, data))
    return tensor


def _encode_kserve_columns(specs: list[TensorSpec], features: Features) -> dict[str, Any]:
    specs_by_name = {spec["name"]: spec for spec in specs}
    frame = convert_features_to_frame(features)
    tensors = []
    for name, column in frame.items():
        datatype = _KSERVE_DATATYPES_BY_KIND.get(np.asarray(column.iloc[:0]).dtype.kind, "BYTES")
        spec = specs_by_name.get(name, TensorSpec(name=name, datatype=datatype, shape=[-1]))
        shape = [len(frame), *[1] * (len(spec["shape"]) - 1)]
        tensors.append(_encode_kserve_tensor(str(name), spec["datatype"], shape, frame[[name]]))
    return {"inputs": tensors, "parameters": {"content_type": "pd"}}


def _encode_kserve_batch(specs: list[TensorSpec], features: Features) -> dict[str, Any]:
    is_numeric = _is_numeric(convert_features_to_frame(features[:1]))
    datatype = "FP64" if is_numeric else "BYTES"
    spec = specs[0] if specs else TensorSpec(name="input-0", datatype=datatype, shape=[])
    row_shape = spec["shape"][1:]
    if not row_shape or min(row_shape) < 0:
        row_shape = features.shape[1:]
    shape = [count_rows(features), *row_shape]
    body = {"inputs": [_encode_kserve_tensor(spec["name"], spec["datatype"], shape, features)]}
    return body if is_numeric else body | {"parameters": {"content_type": "str"}}


def _decode_kserve_response(payload: Any) -> list[Any]:
    """Return the largest float output, or else the largest one. Data may be flat or nested."""
    try:
        outputs = payload["outputs"]
        arrays = [
            np.reshape(np.array(output["data"], object), output["shape"]) for output in outputs
        ]
        float_outputs = [
            (output, array)
            for output, array in zip(outputs, arrays, strict=True)
            if output["datatype"].startswith("FP")
        ]
        largest = max([array for _, array in float_outputs] or arrays, key=np.size)
        if len(float_outputs) > 1 and largest.size == len(largest):  # An output for each column.
            return pd.DataFrame(
                {output["name"]: array.ravel() for output, array in float_outputs}
            ).to_dict("records")
        return largest.reshape(len(largest), -1).tolist()
    except LookupError, TypeError, ValueError, AttributeError:
        raise RetryableRequestError("the response has no outputs that match their shapes") from None


def _encode_mlflow_table(features: Features) -> dict[str, Any]:
    frame = convert_features_to_frame(features)
    return {
        "dataframe_split": {
            "columns": frame.columns.tolist(),
            "data": convert_features_to_lists(frame),
        }
    }


def _encode_mlflow_tensor(features: Features) -> dict[str, Any]:
    return {"inputs": convert_features_to_lists(features)}


def _decode_mlflow_response(payload: Any) -> Any:
    return payload.get("predictions") if isinstance(payload, dict) else None
