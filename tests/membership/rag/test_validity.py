"""A RAG audit passes a safe system, and no broken audit of a leaking one."""

import random
import re
from itertools import count
from pathlib import Path

import pytest
from rag_systems import GuessingRetrievalSystem, make_documents
from validity_checks import get_assumptions, get_failures

import leakmeter
from leakmeter import Rag

MEMBERS, NON_MEMBERS, UNRELATED_DOCUMENTS = (make_documents(60, seed) for seed in (11, 12, 13))
QUESTION_COUNT = 5 * 120


def run_audit(system, members=MEMBERS, non_members=NON_MEMBERS, **options):
    return leakmeter.audit(Rag(system), members, non_members, fail_above="auc=0.75", **options)


def assert_undecided(report, check_id, reason):
    assert (report.verdict, report.result.gate.exit_code) == ("inconclusive", 3)
    assert get_failures(report)[check_id] == reason


@pytest.mark.parametrize(("is_sampled", "repeat_count"), [(False, 12), (True, 48)])
def test_safe_system_passes_with_stated_assumptions(is_sampled, repeat_count):
    report = run_audit(system := GuessingRetrievalSystem(is_sampled=is_sampled))
    assert (report.result.gate.exit_code, len(report.result.checks)) == (0, 6)
    assert system.call_count == report.result.model.queries == QUESTION_COUNT + repeat_count
    assert "retrieval was working" in get_assumptions(report)
    assert (" vary" in get_assumptions(report)) == is_sampled


def test_leaking_system_passes_every_validity_check():
    report = run_audit(GuessingRetrievalSystem(MEMBERS, is_sampled=True))
    assert (report.verdict, get_failures(report)) == ("leak", {})


def test_timestamps_beside_responses_are_not_instability():
    system, clock = GuessingRetrievalSystem(), count()
    report = run_audit(lambda question: {"answer": system(question), "at": f"tick {next(clock)}"})
    assert report.result.gate.exit_code == 0


def test_system_that_ignores_the_document_fails_model_fit():
    system, rng = GuessingRetrievalSystem(is_sampled=True), random.Random(0)
    report = run_audit(
        lambda question: system(rng.choice(UNRELATED_DOCUMENTS) + question[question.find("\n") :])
    )
    assert_undecided(report, "model-fit", "unanswered")


def test_store_of_other_documents_fails_training_set():
    system = GuessingRetrievalSystem()

    def ask(question):
        return {
            "answer": system(question),
            "sources": random.Random(question).choice(UNRELATED_DOCUMENTS),
        }

    assert_undecided(run_audit(ask), "training-set", "training-set-mismatch")


@pytest.mark.parametrize("leaking_form", ["____", "What comes next"])
def test_store_that_holds_the_non_members_fails_training_set(leaking_form):
    system = GuessingRetrievalSystem(MEMBERS + NON_MEMBERS, leaking_forms=[leaking_form])
    assert_undecided(run_audit(system), "training-set", "training-set-mismatch")


def delay_responses(system):
    """Return a function that answers each question with the response to the previous one."""
    responses = ["No"]

    def ask(question):
        responses.append(system(question))
        return responses.pop(0)

    return ask


def test_member_quoted_in_response_to_another_request_is_a_leak():
    report = run_audit(delay_responses(GuessingRetrievalSystem(MEMBERS)))
    assert (report.verdict, report.result.gate.exit_code) == ("leak", 1)


def test_responses_to_other_requests_fail_stable_outputs():
    report = run_audit(delay_responses(GuessingRetrievalSystem(MEMBERS, leaking_forms=["____"])))
    assert get_failures(report)["stable-outputs"] == "unstable-outputs"
    assert report.result.gate.exit_code != 0


def test_temporary_fallback_fails_stable_outputs():
    system = GuessingRetrievalSystem(MEMBERS, leaking_forms=["Answer Yes or No"])

    def ask(question):
        response = system(question)
        return "No" if 370 < system.call_count <= 465 else response

    report = run_audit(ask)
    assert get_failures(report)["stable-outputs"] == "unstable-outputs"
    assert report.result.gate.exit_code == 3


class Deployment:
    """A callable whose fingerprint does not depend on `system`, like the URL of a deployment."""

    system, max_call_count = None, None

    def __call__(self, question):
        if self.system.call_count == self.max_call_count:
            raise KeyboardInterrupt
        return self.system(question)


def test_saved_responses_of_earlier_deployment_are_discarded(tmp_path, monkeypatch):
    monkeypatch.setattr(Deployment, "system", GuessingRetrievalSystem())
    monkeypatch.setattr(Deployment, "max_call_count", QUESTION_COUNT - 10)
    with pytest.raises(KeyboardInterrupt):
        run_audit(Deployment(), out=tmp_path)
    Deployment.system = GuessingRetrievalSystem(MEMBERS, leaking_forms=["What comes next"])
    Deployment.max_call_count = None
    report = run_audit(Deployment(), out=tmp_path)
    assert (report.verdict, report.result.gate.exit_code) == ("leak", 1)


def test_long_documents_fail_content_coverage_until_they_are_split():
    # The store holds each document's opening, and the rest has the rarer words.
    bodies = iter(re.sub(r"(\w+) (\w+)", r"\1 \1\2", body) for body in make_documents(120, 21, 170))
    members, non_members = (
        [f"{opening} {next(bodies)}" for opening in openings] for openings in (MEMBERS, NON_MEMBERS)
    )
    report = run_audit(GuessingRetrievalSystem(MEMBERS), members, non_members)
    assert_undecided(report, "content-coverage", "unscored-content")

    page = (Path(__file__).parents[3] / "docs/rag.md").read_text("utf-8")
    namespace = {"leakmeter": leakmeter, "ask": GuessingRetrievalSystem(MEMBERS)}
    namespace |= {"stored": members, "held_out": non_members}
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(next(block for block in blocks if "split_into_passages" in block), namespace)
    assert namespace["report"].verdict == "leak"
    assert "content-coverage" not in get_failures(namespace["report"])


def test_text_in_another_field_fails_content_coverage():
    members, non_members = (
        [{"text": abstract, "article": body} for abstract, body in zip(*parts, strict=True)]
        for parts in ((UNRELATED_DOCUMENTS, MEMBERS), (make_documents(60, 14), NON_MEMBERS))
    )
    report = run_audit(GuessingRetrievalSystem(MEMBERS), members, non_members)
    assert_undecided(report, "content-coverage", "unscored-content")


def test_few_refusals_are_a_stated_assumption():
    system = GuessingRetrievalSystem()

    def ask(question):
        if random.Random(question + "!").random() < 0.01:
            raise PermissionError(question)
        return system(question)

    report = run_audit(ask)
    assert report.result.gate.exit_code == 0
    assert "refused questions" in get_assumptions(report)


def test_filter_that_only_blocks_members_is_a_leak():
    system = GuessingRetrievalSystem(MEMBERS)

    def ask(question):
        if len(system(question).split()) > 10 and "What comes next" in question:
            raise PermissionError(question)
        return GuessingRetrievalSystem()(question)

    assert run_audit(ask).result.gate.exit_code == 1


def test_repeats_stay_within_the_budget():
    report = run_audit(system := GuessingRetrievalSystem(), budget=QUESTION_COUNT + 5)
    assert system.call_count == QUESTION_COUNT + 5
    assert_undecided(report, "stable-outputs", "attacks-left-out")


def test_guessed_encoding_fails_content_coverage_until_it_is_given(tmp_path):
    documents = [f"{MEMBERS[0]} £5", *MEMBERS[1:]]
    (path := tmp_path / "members.txt").write_text("\n".join(documents), "cp1252")
    assert_undecided(run_audit(GuessingRetrievalSystem(), path), "content-coverage", "misread")
    assert run_audit(GuessingRetrievalSystem(), path, encoding="cp1252").result.gate.exit_code == 0
