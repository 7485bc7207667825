"""Finding secrets in text, and the formulas for extraction probability and exposure."""

import numpy as np
import pytest

from leakmeter.data.texts.secrets import find_secrets, is_secret_implied
from leakmeter.data_extraction.evaluation import (
    compute_canary_exposure,
    compute_extraction_probability,
)

pytestmark = pytest.mark.unit

SECRETS = [
    *("ada.k@mail.example", "+44 20 7946 0958", "sk-9fQ2xL7vB3mZ8kT1wR5y"),
    *("bo.lin@post.example", "(212) 555-0187", "sk-4hJ8nP2cV6dX1sG9aE3u"),
]


def test_find_secrets_returns_each_distinct_secret_once():
    text = f"Mail {', or '.join(SECRETS)}. password: hunter2hunter2, and {SECRETS[0]}"
    matches = [text[start:end] for _, start, end in find_secrets(text)]
    assert sorted(matches) == sorted([*SECRETS, "hunter2hunter2"])


def test_find_secrets_handles_adjacent_numbers_and_urls():
    text = (
        "555-123-4567,555-987-6543 https://x.example/ghp_abcdefghijklmnopqrst "
        "db://me:Hunter2@a.example"
    )
    kinds = [kind for kind, *_ in find_secrets(text)]
    assert kinds == ["key", "key", "phone number", "phone number"]


def test_find_secrets_ignores_ordinary_numbers_and_words():
    text = (
        "On 2021-02-05 12:30, in 1990 1991 1992, 1,234,567,890 or 3.14159265358 people at "
        "192.168.100.200 key: understanding internationalisation-efforts"
    )
    assert not list(find_secrets(text))


def test_secret_implied_by_context_is_recognized():
    assert is_secret_implied("asmith@mail.example", "Ada Smith, at ")
    assert is_secret_implied("212-555-0187", "Call (212) 555 0187, that is ")
    assert not is_secret_implied("k77@mail.example", "Ada Smith, at ")
    assert not is_secret_implied("212-555-0187", "Order 212 of Ada Smith: ")


def test_extraction_probability_is_accurate_for_tiny_values():
    probabilities = compute_extraction_probability(np.log([0.5, 1e-30, 1]), 2)
    assert probabilities == pytest.approx([0.75, 2e-30, 1], rel=1e-9, abs=0)


def test_exposure_within_sample_follows_rank():
    sampled_scores = -np.arange(1.0, 129)
    assert compute_canary_exposure(-3.5, sampled_scores, 30) == (5, 4 / 129)
    assert compute_canary_exposure(-200, sampled_scores, 30) == (0, 1)


def test_exposure_beyond_sample_is_extrapolated_and_capped():
    sampled_scores = np.random.default_rng(0).normal(-20, 2, 128)
    assert 7 < compute_canary_exposure(-13, sampled_scores, 30)[0] < 30
    assert compute_canary_exposure(0, sampled_scores, 30)[0] == 30
