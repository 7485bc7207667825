"""The wire format of any JSON API, from a request template and a path into the response."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jmespath

from leakmeter.data import files
from leakmeter.data.dataset import Features
from leakmeter.errors import InputError, wrap_errors
from leakmeter.models.serving.payloads import (
    WireFormat,
    convert_features_to_frame,
    convert_features_to_lists,
)

BATCH_PLACEHOLDERS = frozenset({"$rows", "$records"})
SINGLE_ROW_PLACEHOLDERS = frozenset({"$row", "$record"})
REQUEST_TEMPLATE_EXAMPLE = """as in --request='{"instances": "$rows"}' --reply='predictions\'"""


class RequestTemplate:
    """A request body with the placeholders $rows, $records, $row, $record and $columns.

    They are replaced as values in the parsed JSON, so no cell can change the request's structure.

    Args:
        template: JSON, as text, a file or an object.
        response_path: A JMESPath expression for the predictions. None selects the whole response.

    Raises:
        InputError: Unless the template has either a batch or a single-row placeholder.
    """

    def __init__(self, template: Any, response_path: str | None) -> None:
        self._template = parse_request_template(template)
        self._select_predictions = compile_response_path(response_path or "@")
        strings = set(files.iter_strings(self._template))
        self.is_single_row = bool(strings & SINGLE_ROW_PLACEHOLDERS)
        if self.is_single_row == bool(strings & BATCH_PLACEHOLDERS):
            raise InputError(
                '--request must hold "$rows" or "$records" for a batch, or else "$row" or '
                f'"$record" for one row, {REQUEST_TEMPLATE_EXAMPLE}. Use single quotes, so that '
                "the shell does not expand them.",
                code="invalid-row-placeholders",
            )

    def build_wire_format(self) -> WireFormat:
        """Return the format that fills in this template."""
        return WireFormat("", self._encode_request, self._decode_response)

    def _encode_request(self, features: Features) -> Any:
        frame = convert_features_to_frame(features)
        rows = convert_features_to_lists(features)
        names = [str(name) for name in frame]
        records = [dict(zip(names, row, strict=True)) for row in convert_features_to_lists(frame)]
        return substitute_placeholders(
            self._template,
            {
                "$rows": rows,
                "$row": rows[0],
                "$records": records,
                "$record": records[0],
                "$columns": names,
            },
        )

    def _decode_response(self, payload: Any) -> Any:
        predictions = self._select_predictions(payload)
        return [predictions] if self.is_single_row else predictions


def compile_response_path(path: str) -> Callable[[Any], Any]:
    """Return a function that evaluates the JMESPath expression `path` on a response."""
    advice = "Write it as results[*].scores."
    with wrap_errors("--reply is not a JMESPath expression", advice, code="invalid-response-path"):
        expression = jmespath.compile(path)

    def select_value(payload: Any) -> Any:
        with wrap_errors(
            "--reply does not fit the server's response",
            advice,
            code="response-path-mismatch",
            redact=True,
        ):
            return expression.search(payload)

    return select_value


def parse_request_template(template: Any) -> Any:
    """Return the object for `template`, which is JSON text, a JSON file or the object itself."""
    if isinstance(template, str | Path):
        with wrap_errors(
            "--request is neither JSON nor a JSON file",
            f"Write it {REQUEST_TEMPLATE_EXAMPLE}.",
            code="invalid-request-template",
        ):
            text = str(template)
            is_inline = text.lstrip().startswith(("{", "[", '"', "'"))
            template = json.loads(text if is_inline else files.read_settings_file(Path(text)))
    if files.exceeds_nesting_depth(template):
        raise InputError(
            f"--request nests over {files.MAX_NESTING_DEPTH} levels. Flatten it.",
            code="request-template-too-deep",
        )
    return template


def substitute_placeholders(template: Any, values: dict[str, Any]) -> Any:
    """Return a copy of `template` in which each string that is a key of `values` is replaced."""
    if isinstance(template, dict):
        return {key: substitute_placeholders(child, values) for key, child in template.items()}
    if isinstance(template, list):
        return [substitute_placeholders(child, values) for child in template]
    return values.get(template, template) if isinstance(template, str) else template
