"""For arbitrary URLs and responses, each endpoint parser returns valid values or rejects them."""

import json
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from fuzzing import generate_json, join_fragments, limit_examples, mutate_json
from hypothesis import given
from hypothesis import strategies as st

from leakmeter import InputError
from leakmeter.errors import redact_credentials
from leakmeter.models.chat import endpoints, rag
from leakmeter.models.language.endpoint import parse_echo_response
from leakmeter.models.serving import protocols
from leakmeter.models.serving.payloads import parse_predictions
from leakmeter.models.serving.request_templates import RequestTemplate
from leakmeter.runtime.http import RetryableRequestError, parse_url

pytestmark = pytest.mark.unit


@limit_examples(60)
@given(
    st.text(min_size=1).filter(str.isprintable),
    join_fragments(*"ah:/@?#[]%. 9", "://", "::1", max_size=8),
)
def test_url_is_parsed_or_rejected_and_password_is_redacted(password, url_suffix):
    with suppress(InputError):
        assert parse_url(f"http://{url_suffix}").host
    message = redact_credentials(f"at http://me:x{''.join(password.split())}x@host/v1?key=1 it")
    assert message == "at http://host/v1 it"


@limit_examples(40)
@given(
    generate_json("$rows", "$row", "$columns", "a"),
    join_fragments(*'a.[]*@|"(', "length(", max_size=5),
)
def test_cell_content_cannot_change_request_structure(request, response_path):
    with suppress(InputError):
        wire_format = RequestTemplate(json.dumps(request), response_path).build_wire_format()
        plain_request, injected_request = (
            wire_format.encode_request(pd.DataFrame({"c": [cell]})) for cell in ("CELL", '$rows"}')
        )
        assert json.dumps(plain_request).replace('"CELL"', json.dumps('$rows"}')) == json.dumps(
            injected_request
        )
        wire_format.decode_response({"a": [1]})


ROWS = np.zeros((2, 1))
TENSOR = {"name": "p", "datatype": "FP32", "shape": [2, 2], "data": [0.5] * 4}
RESPONSES = [
    (protocols.list_kserve_formats([], ROWS)[0], {"outputs": [TENSOR]}),
    (protocols.list_mlflow_formats(ROWS, None)[0], {"predictions": [[0.5, 0.5], [0.5, 0.5]]}),
    (
        protocols.list_mlflow_formats(ROWS, None)[0],
        {"predictions": [{"a": 0.5, "b": 0.5}, {"a": 0.5, "b": 0.5}]},
    ),
]


@limit_examples(80)
@given(st.sampled_from(RESPONSES), st.data())
def test_mutated_response_has_prediction_per_row_or_is_rejected(protocol, data):
    wire_format, response = protocol
    with suppress(InputError, RetryableRequestError):
        values = parse_predictions(
            wire_format.decode_response(data.draw(mutate_json(response))), 2
        ).values
        assert len(values) == 2
        assert not pd.isna(values).any()


@limit_examples(40)
@given(
    mutate_json({"inputs": [TENSOR, TENSOR | {"name": "q"}]}) | mutate_json({"inputs": [TENSOR]})
)
def test_mutated_kserve_metadata_still_gives_request(metadata):
    inputs = protocols.parse_kserve_inputs(metadata)
    protocols.infer_kserve_schema(inputs)
    assert protocols.list_kserve_formats(inputs, ROWS)[0].encode_request(ROWS)["inputs"]


TOKENS = [{"token": "Yes", "logprob": -0.1, "top_logprobs": [{"token": "No", "logprob": -2}]}]
CHOICE = {"message": {"content": "Yes"}, "logprobs": {"content": TOKENS}}


@limit_examples(60)
@given(
    mutate_json({"choices": [CHOICE]}),
    mutate_json({"answer": [{"text": "Yes"}], "logprobs": TOKENS}),
)
def test_mutated_chat_response_has_text_and_finite_scores_or_is_rejected(completion, rag_response):
    for parse_response, payload in (
        (endpoints.parse_chat_completion, completion),
        (rag.parse_rag_response, rag_response),
    ):
        with suppress(InputError, RetryableRequestError):
            reply = parse_response(payload)
            assert isinstance(reply.text, str)
            assert np.isfinite([reply.yes_log_odds or 0, reply.mean_log_prob or 0]).all()


ECHO = {"tokens": ["a", " b", " c"], "token_logprobs": [None, -1, -2], "top_logprobs": [None] * 3}


@limit_examples(60)
@given(mutate_json({"choices": [{"logprobs": ECHO}], "usage": {"prompt_tokens": 2}}, ("a", " b")))
def test_mutated_echo_response_has_finite_token_scores_or_is_rejected(response):
    with suppress(RetryableRequestError):
        tokens = parse_echo_response(response, "a b")
        assert len({values.shape for values in tokens.values()}) == 1
        assert np.isfinite(tokens["log_p"]).all()
