"""Verdicts on language models, and the contents of their reports."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from error_codes import raises_code
from tiny_language import (
    MEMBERS,
    NON_MEMBERS,
    UNRELATED_TEXTS,
    WORDS,
    get_base_model,
    get_tuned_model,
    make_sentences,
    run_audit,
    train_model,
)

import leakmeter


def test_cli_matches_python_api_and_writes_no_member_text(
    language_directory, run_cli, monkeypatch, tmp_path
):
    monkeypatch.chdir(language_directory)
    command = f"audit ./tuned --members train.jsonl --non-members held-out.jsonl --out {tmp_path}"
    exit_code, output, _ = run_cli(f"{command} --reference base --fail-above auc=0.6")
    assert (exit_code, output[:4]) == (1, "LEAK")
    scores = leakmeter.Report.load(tmp_path).scores["headline"]
    assert scores.to_numpy() == pytest.approx(run_audit().scores["headline"])
    for content in (path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()):
        assert not any(text[:25].encode() in content for text in MEMBERS)
    assert "--reference" in run_cli(command)[1]


def test_all_attacks_run_log_their_duration_and_preserve_random_state(auxiliary_models, capsys):
    model, initial_state = get_tuned_model(), torch.get_rng_state()
    options = {"attacks": "all", "helpers": auxiliary_models, "neighbors": 2, "references": 2}
    report = run_audit(model, MEMBERS[:10], NON_MEMBERS[:10], **options)
    assert torch.equal(initial_state, torch.get_rng_state())
    assert "will take about" in capsys.readouterr().err
    skipped_ids = [attack.id for attack in report.result.attacks if attack.status != "ran"]
    assert skipped_ids == ["premia", "premia-pair", "whole-record"]


@cache
def train_unlearned_model():
    return train_model(get_base_model(), make_sentences(1200, 9), 1, forget=MEMBERS)


@pytest.mark.parametrize("attacks", [None, "loss"])
def test_members_scoring_far_below_non_members_are_a_leak(attacks):
    report = run_audit(train_unlearned_model(), attacks=attacks)
    assert report.verdict == "leak"
    assert "unlearning" in " ".join(report.result.warnings)
    assert report.check("auc=0.6").exit_code == 1


@pytest.mark.parametrize("options", [{}, {"reference": None}], ids=["reference", "no-reference"])
@pytest.mark.parametrize("shift", [{"words": WORDS[:90]}, {"lengths": (23, 30)}])
def test_shifted_split_is_inconclusive(shift, options):
    report = run_audit(None, make_sentences(200, 11), make_sentences(200, 12, **shift), **options)
    assert (report.verdict, report.result.controls.shifted) == ("inconclusive", True)
    assert report.check("auc=1").exit_code == 3


def test_small_shift_does_not_hide_large_leak():
    assert run_audit(None, MEMBERS, make_sentences(80, 12, lengths=(21, 28))).verdict == "leak"


def test_none_found_requires_reference_and_default_attacks():
    splits = [make_sentences(1800, seed, lengths=(6, 9)) for seed in (11, 12)]
    model = train_model(get_base_model(), make_sentences(800, 9, lengths=(6, 9)), 1, rate=1e-3)
    report = run_audit(model, *splits)
    assert (report.verdict, report.check("auc=0.6").exit_code) == ("none-found", 0)
    # These reasons take precedence over the sample size, so smaller splits suffice.
    for options, reason in [
        ({"reference": None}, "no-reference"),
        ({"reference": model}, "no-reference"),
        ({"attacks": "loss"}, "attacks-left-out"),
    ]:
        report = run_audit(model, *(texts[:400] for texts in splits), **options)
        assert (report.result.reason, report.check("auc=0.6").exit_code) == (reason, 3)


def test_document_chunks_suggest_units_and_are_grouped_by_them():
    rng = np.random.default_rng(0)
    chunks = [
        {"text": text, "doc": index}
        for index in range(60)
        for text in make_sentences(6, index, words=rng.choice(WORDS, 8))
    ]
    assert run_audit(None, chunks[:180], chunks[180:]).result.controls.suggests_units
    result = run_audit(None, chunks[:180], chunks[180:], unit="doc").result
    assert result.data.units == 60
    assert (result.controls.shifted, result.verdict) == (False, "inconclusive")


def test_texts_in_both_splits_are_dropped_from_both():
    splits = (texts + UNRELATED_TEXTS[:20] for texts in (MEMBERS, NON_MEMBERS))
    data = run_audit(None, *splits, attacks="loss", reference=None).result.data
    assert (data.members, data.non_members, data.overlap_dropped) == (80, 80, True)


@pytest.mark.parametrize("members", [None, MEMBERS[40:]], ids=["no-members", "members"])
@pytest.mark.parametrize("is_trained_on", [True, False])
def test_candidates_get_individual_and_set_p_values(members, is_trained_on, auxiliary_models):
    candidates = ["", *(MEMBERS if is_trained_on else UNRELATED_TEXTS)[:40]]
    options = {"attacks": "learned,wbc,dataset-inference,smi", "helpers": auxiliary_models}
    report = run_audit(None, members, candidates=candidates, **options)
    summary = report.result.candidates
    assert summary.trained_on == is_trained_on
    is_significant = {name: p_value < 0.01 for name, p_value in summary.set_p_values.items()}
    assert is_significant == dict.fromkeys(["dataset-inference", "smi"], is_trained_on)
    assert list(report.candidates["row"]) == list(range(1, 41))
    assert (report.candidates["p_value"].median() < 0.1) == is_trained_on


def test_single_candidate_gets_rank_p_value():
    report = run_audit(None, None, make_sentences(200, 2), candidates=MEMBERS[:1])
    assert report.candidates["p_value"][0] == pytest.approx(1 / 201)
    assert report.result.candidates.trained_on


def test_shading_is_strongest_on_memorized_tokens():
    unseen_texts = make_sentences(160, 13, lengths=(8, 9))
    members, non_members = (
        [f"{text} {suffix}" for text, suffix in zip(texts, unseen_texts[index::2], strict=True)]
        for index, texts in enumerate((MEMBERS, NON_MEMBERS))
    )
    report = run_audit(None, members, non_members, show_records=True)
    assert report.result.most_exposed
    for record in report.result.most_exposed:
        segments, weights = zip(*record.shading, strict=True)
        assert "".join(segments) == record.content == members[record.row]
        assert np.mean(weights[5:18]) > np.mean(weights[-8:])
    assert "shading" in json.dumps(report.to_dict())


def test_language_option_is_rejected_for_classifier(working_directory, run_cli):
    exit_code, _, error = run_cli("audit model.joblib --members train.csv --window 16")
    assert (exit_code, error.split()[-1]) == (2, "[option-not-applicable]")
    assert "--window" in error


def test_memorization_gate_metric_is_rejected_for_audit():
    with raises_code("unknown-gate-metric"):
        run_audit(fail_above="exposure=3")
