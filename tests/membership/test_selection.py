"""The model, the records and the options select one built-in family."""

import pytest
from PIL import Image
from sklearn.dummy import DummyClassifier

import leakmeter
from leakmeter.core.command import validate_config
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.selection import find_family

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("empty_working_directory")]

TEXTS = ["The first document of the store.", "The second document of the store."]
LABELED_TEXTS = [{"text": text, "label": 1} for text in TEXTS]
PAIRS = [(Image.new("RGB", (4, 4)), text) for text in TEXTS]
CHAT_URL = "http://127.0.0.1:1/v1"


def answer_query(query):
    return query


@pytest.mark.parametrize(
    ("expected", "model", "members", "options"),
    [
        ("classifier", DummyClassifier(), TEXTS, {}),
        ("classifier", "model.skops", "train.csv", {}),
        ("classifier", answer_query, LABELED_TEXTS, {}),
        ("classifier", "http://127.0.0.1:1/invocations", PAIRS, {}),
        ("classifier", CHAT_URL, TEXTS, {"request": '{"rows": "$rows"}'}),
        ("language", "organization/model", TEXTS, {}),
        ("language", CHAT_URL, TEXTS, {}),
        ("multimodal", "organization/model", PAIRS, {}),
        ("multimodal", CHAT_URL, PAIRS, {}),
        ("rag", answer_query, TEXTS, {}),
        ("rag", leakmeter.Rag(answer_query), LABELED_TEXTS, {}),
        ("rag", CHAT_URL, TEXTS, {"rag": True}),
        ("rag", CHAT_URL, TEXTS, {"request": '{"query": "$question"}'}),
    ],
)
def test_find_family_selects_builtin_family(expected, model, members, options):
    config = validate_config(AuditConfig, {"model": model, "members": members} | options)
    assert find_family(config).name == expected
