"""A service whose outputs depend on anything but the record cannot pass."""

import numpy as np
import pytest
from error_codes import raises_code
from hypothesis import given, settings
from hypothesis import strategies as st
from loopback_servers import JsonHandler, run_mock_server
from sample_tables import make_forest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from validity_helpers import assert_blocked_by, create_splits, get_check, run_audit

from leakmeter.models.base import compare_outputs

pytestmark = pytest.mark.usefixtures("shared_fits")

MEMBERS, NON_MEMBERS = create_splits(300)
LEAKY_MODEL, SAFE_MODEL = make_forest().fit(*MEMBERS), LogisticRegression().fit(*MEMBERS)


class Handler(JsonHandler):
    def do_POST(self):
        rows, server = np.array(self.body()["inputs"]), self.server
        if server.row_count >= server.max_row_count:
            return self.reply(400, {})
        server.row_count += len(rows)
        return self.reply(200, {"predictions": server.predict(rows).tolist()})


@pytest.fixture
def server():
    state = {"predict": SAFE_MODEL.predict_proba, "row_count": 0, "max_row_count": np.inf}
    with run_mock_server(Handler, **state) as mock_server:
        yield mock_server


def audit_endpoint(server, **options):
    return run_audit(f"{server.root}/invocations", MEMBERS, NON_MEMBERS, rate=5000, **options)


def test_checks_add_at_most_fifty_queries(server):
    result = audit_endpoint(server)
    assert result.gate.exit_code == 0
    assert result.model.queries - 5 * 600 <= 50
    assert server.row_count <= result.model.queries


def test_reordered_rows_fail_stable_outputs(server):
    server.predict = lambda rows: LEAKY_MODEL.predict_proba(rows)[np.argsort(rows[:, 0])]
    assert_blocked_by(audit_endpoint(server), "stable-outputs", "unstable-outputs")


def test_fallback_during_audit_fails_stable_outputs(server):
    server.predict = lambda rows: (
        LEAKY_MODEL.predict_proba(rows) if server.row_count < 300 else np.full((len(rows), 2), 0.5)
    )
    assert_blocked_by(audit_endpoint(server), "stable-outputs", "unstable-outputs")


def test_resumed_audit_discards_cached_responses_of_replaced_model(server, tmp_path):
    server.max_row_count = 500
    with raises_code("request-rejected"):
        audit_endpoint(server, out=tmp_path)
    server.predict, server.max_row_count = LEAKY_MODEL.predict_proba, np.inf
    resumed = audit_endpoint(server, out=tmp_path)
    assert resumed.verdict == "leak"
    assert resumed.headline == audit_endpoint(server).headline


def add_noise(model, scale):
    rng = np.random.default_rng(0)
    return lambda rows: softmax(
        np.log(model.predict_proba(rows) + 0.01) + rng.normal(0, scale, (len(rows), 2)), axis=1
    )


def test_averaging_finds_leak_under_per_query_noise():
    result = run_audit(add_noise(LEAKY_MODEL, 4), MEMBERS, NON_MEMBERS)
    assert result.verdict == "leak"
    assert result.headline.figures.auc.value > 0.65
    assert_blocked_by(result, "stable-outputs", "unstable-outputs")


def test_low_noise_is_averaged_out():
    result = run_audit(add_noise(SAFE_MODEL, 0.025), MEMBERS, NON_MEMBERS)
    assert get_check(result, "stable-outputs").status == "passed"
    # A deterministic model gets 5 queries per record, and at most 50 for the checks.
    assert result.model.queries >= 6 * 600


def test_randomized_labels_fail_stable_outputs():
    rng = np.random.default_rng(0)

    def predict(rows):
        return LEAKY_MODEL.predict(rows) ^ (rng.random(len(rows)) < 0.3)

    result = run_audit(predict, MEMBERS, NON_MEMBERS)
    assert result.model.on_members > 0.85
    assert_blocked_by(result, "stable-outputs", "unstable-outputs")


def test_estimator_whose_probabilities_saturate_passes():
    features = MEMBERS[0].copy()
    features[0, :3] = 1000
    result = run_audit(SAFE_MODEL, (features, MEMBERS[1]), NON_MEMBERS)
    assert get_check(result, "stable-outputs").status == "passed"


def test_function_that_squeezes_single_row_passes():
    result = run_audit(
        lambda rows: SAFE_MODEL.predict_proba(rows)[:, 1:].squeeze(), MEMBERS, NON_MEMBERS
    )
    assert get_check(result, "stable-outputs").status == "passed"


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.floats(1e-2, 1e3), st.booleans())
def test_compare_outputs_accepts_rounding_and_rejects_other_rows(seed, scale, as_probabilities):
    logits = np.random.default_rng(seed).permutation(np.linspace(-1, 1, 12))[:, None] * [1, -1]
    values = softmax(logits * min(scale, 4), axis=1) if as_probabilities else logits * scale
    assert compare_outputs(values, values.astype(np.float32)).all()
    assert not compare_outputs(values, np.roll(values, 1, axis=0)).any()
