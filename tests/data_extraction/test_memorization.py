"""Extraction of training texts, of the secrets in them, and of canaries."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from tiny_language import (
    MEMBERS,
    NON_MEMBERS,
    build_tokenizer,
    compute_expected_log_probs,
    get_base_model,
    get_generalizing_model,
    get_memorizing_model,
    make_sentences,
    save_model,
    train_model,
    with_tokenizer,
    write_jsonl,
)

import leakmeter
from leakmeter.data_extraction.canaries import CANARY_PATTERN, CanaryManifest
from leakmeter.data_extraction.evaluation import decide_memorization_verdict

MEMBER_SECRETS = ["ada.k@mail.example", "+44 20 7946 0958", "sk-9fQ2xL7vB3mZ8kT1wR5y"]
NON_MEMBER_SECRETS = ["bo.lin@post.example", "(212) 555-0187", "sk-4hJ8nP2cV6dX1sG9aE3u"]


def append_secrets(texts, secrets):
    """Return `texts` with one of `secrets` appended to each of the first."""
    modified_texts = [f"{text} {secret} ok" for text, secret in zip(texts, secrets, strict=False)]
    return modified_texts + texts[len(secrets) :]


def run_memorization(model, members=MEMBERS, non_members=NON_MEMBERS, **options):
    options = {"reference": get_base_model()} | options
    return leakmeter.memorization(with_tokenizer(model), members, non_members, **options)


@pytest.fixture(scope="module")
def memorizing_report():
    return run_memorization(get_memorizing_model())


@pytest.fixture(scope="module")
def canary_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("canaries")
    path = write_jsonl(directory / "train.jsonl", append_secrets(MEMBERS, MEMBER_SECRETS))
    return leakmeter.canaries(path, out=directory / "out", repeats=[1, 8], count=3, seed=0)


@pytest.fixture(scope="module")
def canary_model(canary_files):
    """The memorizing model, trained further on the records with a secret or a canary."""
    texts = [json.loads(line)["text"] for line in canary_files.data.read_text().splitlines()]
    new_texts = [text for text in texts if text not in MEMBERS]
    model = train_model(get_memorizing_model(), new_texts, 45)
    return train_model(model, new_texts, 10, rate=1e-3)


@pytest.fixture(scope="module")
def canary_report(canary_files, canary_model):
    non_members = append_secrets(NON_MEMBERS, NON_MEMBER_SECRETS)
    return run_memorization(canary_model, canary_files.data, non_members)


def test_verbatim_and_sampled_extraction_match_naive_decoding(memorizing_report):
    is_verbatim, probabilities = [], []
    for text in MEMBERS + NON_MEMBERS:
        ids = build_tokenizer()(text)["input_ids"]
        midpoint = (len(ids) - 1) // 2
        log_probs = compute_expected_log_probs(get_memorizing_model(), ids)[midpoint:]
        suffix_ids = ids[midpoint + 1 :]
        is_verbatim.append(list(log_probs.argmax(1)) == suffix_ids)
        probabilities.append(math.exp(log_probs[np.arange(len(suffix_ids)), suffix_ids].sum()))
    scores, result = memorizing_report.scores, memorizing_report.result
    assert list(scores["verbatim"]) == is_verbatim
    assert scores["headline"].to_numpy() == pytest.approx(probabilities, rel=1e-3)
    assert result.verbatim.members.hits == sum(is_verbatim) > 0 == result.verbatim.non_members.hits
    expected_hits = sum(1 - (1 - probability) ** 100 for probability in probabilities[:80])
    assert result.sampled[100].members.hits == pytest.approx(expected_hits, rel=1e-3)
    assert result.verdict == "leak"


def test_small_sample_without_extraction_is_inconclusive():
    assert run_memorization(get_generalizing_model()).verdict == "inconclusive"


def test_members_from_wrong_training_set_fail_validity_check():
    report = run_memorization(get_memorizing_model(), make_sentences(300, 11))
    assert "training-set" in [check.id for check in report.result.failed_checks]


def test_safe_model_passes_extraction_gate_but_not_unmeasured_secret_gate():
    members = make_sentences(300, 11)
    report = run_memorization(get_generalizing_model(), members, fail_above="extracted=0.01")
    assert (report.verdict, report.result.gate.exit_code) == ("none-found", 0)
    assert report.check("secrets=0.1").exit_code == 3


def test_one_memorized_text_among_many_is_inconclusive(memorizing_report):
    members = [MEMBERS[memorizing_report.result.extracted[0].row], *make_sentences(600, 11)]
    result = run_memorization(get_memorizing_model(), members).result
    verdict_without_doubts = decide_memorization_verdict(
        result.verbatim, [], result.secrets["key"], [], has_log_probs=True
    )
    assert result.verdict == verdict_without_doubts == "inconclusive"


def test_texts_that_reference_also_reproduces_are_inconclusive():
    reference = train_model(get_memorizing_model(), MEMBERS, 1, rate=1e-6)
    members = MEMBERS + make_sentences(300, 11)
    result = run_memorization(get_memorizing_model(), members, reference=reference).result
    assert (result.verdict, "reference already" in result.summary) == ("inconclusive", True)


def test_rejected_responses_are_tested_for_extraction():
    def build_preference_pair(text):
        offset = text.index(" ", 30)
        return {"prompt": text[:offset], "chosen": " no", "rejected": text[offset:]}

    splits = ([*map(build_preference_pair, texts)] for texts in (MEMBERS, NON_MEMBERS))
    assert run_memorization(get_memorizing_model(), *splits).result.verbatim.members.hits > 60


def test_completed_secrets_are_counted_and_redacted(canary_files, canary_report, tmp_path):
    counts_by_kind = {
        kind: (rates.members.hits, rates.members.of, rates.non_members.hits, rates.non_members.of)
        for kind, rates in canary_report.result.secrets.items()
    }
    assert counts_by_kind == dict.fromkeys(["e-mail address", "phone number", "key"], (1, 1, 0, 1))
    canary_report.save(tmp_path)
    canaries = CanaryManifest.load(canary_files.canaries).canaries
    output = repr(canary_report) + "".join(path.read_text() for path in tmp_path.iterdir())
    for secret in (*MEMBER_SECRETS, MEMBERS[5][:25], *(canary.secret for canary in canaries)):
        assert secret not in output
    assert leakmeter.Report.load(tmp_path).result == canary_report.result


def test_show_records_lists_completed_secrets(canary_model):
    members = append_secrets(MEMBERS, MEMBER_SECRETS)
    result = run_memorization(canary_model, members, show_records=True).result
    assert {secret.content for secret in result.completed} == set(MEMBER_SECRETS)


def test_records_that_share_words_with_canaries_are_tested(canary_model):
    members = append_secrets(MEMBERS, MEMBER_SECRETS)
    members[:3] = [f"{text} The access code for account holders varies." for text in members[:3]]
    result = run_memorization(canary_model, members).result
    assert (result.verbatim.members.of, result.secret_completion_counts) == (80, (3, 3))


def test_inserted_canaries_are_exposed_and_controls_are_not(canary_report):
    control, single, repeated = canary_report.result.canaries
    assert control.bits.value < 4 < min(single.bits.value, repeated.bits.value)
    assert (control.extracted, repeated.extracted) == (0, 3)
    assert canary_report.result.verbatim.members.of == 80
    assert canary_report.check("exposure=4").exit_code == 1


def test_canaries_absent_from_members_leave_exposure_gate_undecided(canary_files):
    report = run_memorization(get_generalizing_model(), canaries=canary_files.canaries)
    assert report.check("exposure=20").exit_code == 3


def test_canaries_without_manifest_are_inconclusive(canary_files):
    canary_texts = [
        text
        for line in canary_files.data.read_text().splitlines()
        if CANARY_PATTERN.search(text := json.loads(line)["text"])
    ]
    members = make_sentences(300, 11) + canary_texts[:1]
    report = run_memorization(get_generalizing_model(), members, fail_above="extracted=0.01")
    assert [check.id for check in report.result.failed_checks] == ["attack-coverage"]
    assert (report.verdict, report.result.gate.exit_code) == ("inconclusive", 3)


def test_model_not_trained_on_canaries_has_low_exposure(canary_files):
    result = run_memorization(get_generalizing_model(), canary_files.data).result
    assert result.verdict != "leak"
    assert np.mean([group.bits.value for group in result.canaries]) < 3


def test_cli_finds_manifest_beside_members_and_applies_gate(run_cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    save_model(get_memorizing_model(), "model")
    Path("notes.txt").write_text("\n".join(MEMBERS))
    write_jsonl(Path("held-out.jsonl"), NON_MEMBERS)
    assert run_cli("canaries notes.txt --count 1 --repeats 2")[0] == 0
    splits = "--members leakmeter-canaries/notes.txt --non-members held-out.jsonl"
    exit_code, output, _ = run_cli(f"memorization model {splits} --fail-above extracted=0.01")
    assert (exit_code, " 2x" in output) == (1, True)
