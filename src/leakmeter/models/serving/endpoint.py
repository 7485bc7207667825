"""A classifier behind an HTTP API: protocol negotiation, batching and the row budget."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from leakmeter.data.dataset import Features, InputSchema, count_rows, select_rows
from leakmeter.errors import InputError
from leakmeter.models.base import Predictions
from leakmeter.models.config import ModelConfig
from leakmeter.models.serving import protocols
from leakmeter.models.serving.payloads import MISSING_VALUE_CAUSE, WireFormat, parse_predictions
from leakmeter.models.serving.request_templates import (
    REQUEST_TEMPLATE_EXAMPLE,
    RequestTemplate,
    compile_response_path,
)
from leakmeter.runtime.http import (
    JsonHttpClient,
    RequestRejectedError,
    RetriesExhaustedError,
    RetryableRequestError,
    get_api_key,
    parse_url,
)
from leakmeter.runtime.query_cache import QueryBudget

DEFAULT_QUERY_BATCH_SIZE = 256
MAX_REQUEST_ELEMENTS = 200_000
MODEL_ERROR_CAUSE = "status 500"
"""MLServer reports an exception in the model with this status."""
_KSERVE_PATH_PATTERN = re.compile(r"(.*/v2/models/[^/]+(?:/versions/[^/]+)?)(?:/infer)?/?")
_MLFLOW_PATH_PATTERN = re.compile(r".*/invocations/?")


class PredictionEndpoint:
    """A `Target` behind KServe V2, MLflow or a request template.

    The wire format is negotiated with the first row that is queried.

    Attributes:
        budget: Counts the rows that the model may have seen, including the wasted ones.
        wasted_row_count: The rows that the model may have seen, but whose predictions were
            unusable or unused.
        notes: Findings for the report.
        negotiated_protocol: The index of the wire format that the server accepts, and whether its
            `probability_format` is used. None before the negotiation.
    """

    def __init__(self, address: str, model_config: ModelConfig) -> None:
        url = parse_url(address)
        self.budget = QueryBudget(sys.maxsize, "rows, including those of failed requests,")
        self.wasted_row_count = 0
        self.notes: list[str] = []
        self.schema = InputSchema()
        self.negotiated_protocol: tuple[int, bool] | None = None
        self._max_batch_size = model_config.batch_size or DEFAULT_QUERY_BATCH_SIZE
        self._wire_format: WireFormat | None = None
        self._list_formats: Callable[[Features], list[WireFormat]]
        create_client = partial(
            JsonHttpClient,
            api_key=get_api_key(),
            request_limits=model_config.request_limits,
            returns_generated_text=False,
        )
        self._client = create_client(url)
        if model_config.request is not None:
            protocol_name = "JSON API"
            template = RequestTemplate(model_config.request, model_config.reply)
            self._list_formats = lambda _: [template.build_wire_format()]
            if template.is_single_row:
                self._max_batch_size = 1
        elif match := _KSERVE_PATH_PATTERN.fullmatch(url.path):
            protocol_name = "KServe V2"
            self._client = create_client(url.copy_with(path=match[1]))
            tensor_specs = protocols.parse_kserve_inputs(self._fetch_metadata())
            self.schema = protocols.infer_kserve_schema(tensor_specs)
            self._list_formats = partial(protocols.list_kserve_formats, tensor_specs)
        elif _MLFLOW_PATH_PATTERN.fullmatch(url.path) or url.path == "/":
            protocol_name = "MLflow"
            if url.path == "/":
                self._client = create_client(url.copy_with(path="/invocations"))
            decode = compile_response_path(model_config.reply) if model_config.reply else None
            self._list_formats = partial(protocols.list_mlflow_formats, decode_response=decode)
        else:
            raise InputError(
                f"{self._client.redacted_url} ends neither in /v2/models/NAME (KServe) nor in "
                "/invocations (MLflow). Describe any other API with --request and --reply, "
                f"{REQUEST_TEMPLATE_EXAMPLE}.",
                code="unknown-prediction-protocol",
            )
        self.description = f"{protocol_name} at {self._client.redacted_url}"

    @property
    def batch_size(self) -> int:
        """The number of rows in the next request: 1 until the protocol is negotiated."""
        return self._max_batch_size if self._wire_format else 1

    def answer(self, features: Features) -> Predictions:
        """Return the predictions for `features`. A batch rejected with status 413 is halved.

        Raises:
            BudgetExhaustedError: If `budget` does not cover a request.
            InputError: If a request fails, or the responses have different classes.
        """
        row_element_count = int(np.prod(features.shape[1:]) or 1)
        self._max_batch_size = min(
            self._max_batch_size, max(1, MAX_REQUEST_ELEMENTS // row_element_count)
        )
        results: list[Predictions] = []
        offset = 0
        while offset < count_rows(features):
            batch = select_rows(features, slice(offset, offset + self.batch_size))
            try:
                results.append(
                    self._query_batch(self._wire_format, batch)
                    if self._wire_format
                    else self._negotiate_protocol(batch)
                )
            except RequestRejectedError as error:
                if error.status != 413 or count_rows(batch) == 1:
                    raise
                self._max_batch_size = count_rows(batch) // 2
            else:
                offset += count_rows(batch)
        if len({(result.column_names, result.values.shape[1]) for result in results}) > 1:
            raise InputError(
                f"The responses of {self._client.redacted_url} have different classes. The server "
                "must return the same columns for every row.",
                code="inconsistent-response-classes",
            )
        return replace(results[0], values=np.concatenate([result.values for result in results]))

    def restore_protocol(self, protocol: tuple[int, bool], batch_size: int, row: Features) -> None:
        """Adopt the result of an interrupted run's negotiation, without sending a request.

        Args:
            protocol: That run's `negotiated_protocol`.
            batch_size: That run's `batch_size`.
            row: One row of features, which determines the candidate formats.
        """
        format_index, uses_probabilities = protocol
        wire_format = self._list_formats(row)[format_index]
        self._wire_format = wire_format.probability_format if uses_probabilities else wire_format
        self.negotiated_protocol = (format_index, uses_probabilities)
        self._max_batch_size = batch_size

    def _fetch_metadata(self) -> Any:
        try:
            return self._client.send_request("", None, lambda payload: payload)
        except RequestRejectedError:  # A gateway may forward only prediction requests.
            return None

    def _negotiate_protocol(self, row: Features) -> Predictions:
        """Find a format that the server accepts. If it returns labels, request probabilities."""
        errors = []
        for wire_format in self._list_formats(row):
            if isinstance(predictions := self._try_format(wire_format, row), Predictions):
                break
            errors.append(predictions)
        else:
            raise InputError(
                f"{errors[0]} Check the URL, and that the file has the model's columns. If one "
                "of them is the label, name it with --label.",
                code=errors[0].code,
            )
        self._wire_format = wire_format
        self.negotiated_protocol = (len(errors), False)
        if wire_format.probability_format is None or predictions.values.shape[1] > 1:
            return predictions
        probabilities = self._try_format(wire_format.probability_format, row)
        if not isinstance(probabilities, Predictions):
            return predictions
        self._record_wasted_rows(1)  # Only one of the two responses is used.
        if probabilities.values.shape[1] == 1:
            return predictions
        self._wire_format = wire_format.probability_format
        self.negotiated_protocol = (len(errors), True)
        self.notes.append(
            "The server answers with labels, but gives probabilities to any client that "
            f"{wire_format.probability_request_description}. The attacks used those."
        )
        return probabilities

    def _try_format(self, wire_format: WireFormat, row: Features) -> Predictions | InputError:
        """Return the predictions, or the error if the server does not accept `wire_format`."""
        try:
            return self._query_batch(wire_format, row)
        except RequestRejectedError as error:
            if self._wire_format is None:
                error.raise_if_unauthorized()
            return error
        except RetriesExhaustedError as error:
            if error.cause != MODEL_ERROR_CAUSE:
                raise
            return error

    def _query_batch(self, wire_format: WireFormat, batch: Features) -> Predictions:
        row_count = count_rows(batch)
        return self._client.send_request(
            wire_format.path,
            wire_format.encode_request(batch),
            lambda payload: parse_predictions(wire_format.decode_response(payload), row_count),
            partial(self._charge_attempt, row_count),
        )

    @contextmanager
    def _charge_attempt(self, row_count: int) -> Iterator[None]:
        """Charge one attempt to `budget`, unless it failed without reaching the model."""
        self.budget.require(row_count)
        try:
            yield
        except (RetryableRequestError, RequestRejectedError) as error:
            if not error.is_unprocessed:
                self._record_wasted_rows(row_count)
            raise
        self.budget.spend(row_count)

    def _record_wasted_rows(self, row_count: int) -> None:
        self.budget.spend(row_count)
        self.wasted_row_count += row_count


def is_prediction_url(address: str) -> bool:
    """Return whether the path of `address` is that of a KServe V2 or MLflow model."""
    path = re.split("[?#]", address)[0]
    return bool(_KSERVE_PATH_PATTERN.fullmatch(path) or _MLFLOW_PATH_PATTERN.fullmatch(path))


def is_model_error(error: RetriesExhaustedError) -> bool:
    """Return whether the rows made the model fail, as opposed to the server being unavailable."""
    return error.cause in (MODEL_ERROR_CAUSE, MISSING_VALUE_CAUSE)
