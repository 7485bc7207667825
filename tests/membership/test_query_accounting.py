"""A report's query count, which the attack contract relies on, equals the calls of the model."""

import pytest
from rag_systems import HELD_OUT_DOCUMENTS, STORED_DOCUMENTS, RetrievalSystem
from sample_tables import make_forest, make_noisy_splits

import leakmeter
from leakmeter.membership.validity import REPEAT_QUERY_COUNT

pytestmark = pytest.mark.unit


class CountingClassifier:
    def __init__(self, model):
        self.model, self.classes_, self.row_count = model, model.classes_, 0

    def predict_proba(self, X):
        self.row_count += len(X)
        return self.model.predict_proba(X)


def test_classifier_query_count_equals_predicted_rows():
    splits = make_noisy_splits(100)
    model = CountingClassifier(make_forest(5).fit(*splits[0]))
    report = leakmeter.audit(model, *splits, attacks=["loss", "label-only"], jobs=1)
    assert model.row_count == report.result.model.queries


def test_rag_query_count_equals_distinct_questions_plus_repeats():
    system, questions = RetrievalSystem(logprobs=True), []

    def record_question(question):
        questions.append(question)
        return system(question)

    splits = STORED_DOCUMENTS[:15], HELD_OUT_DOCUMENTS[:15]
    report = leakmeter.audit(leakmeter.Rag(record_question), *splits, attacks=["all"])
    assert len(questions) == report.result.model.queries == len(set(questions)) + REPEAT_QUERY_COUNT
