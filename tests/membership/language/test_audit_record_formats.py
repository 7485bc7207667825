"""Auditing prompted, preference and degenerate records, and files with a membership column."""

from functools import cache

import numpy as np
import pytest
import tiny_language
from error_codes import raises_code
from tiny_language import MEMBERS, NON_MEMBERS

import leakmeter
from leakmeter.data.texts.loading import read_text_records
from leakmeter.models.language.template import CONCATENATION_TEMPLATES

LOSS_ONLY = {"attacks": ["loss"], "reference": None}
ALPACA_TEMPLATE = "### Instruction:\n{prompt}\n\n### Response:\n"


def make_completions(seed):
    return [
        {"prompt": pair["prompt"], "completion": pair["chosen"].strip()}
        for pair in tiny_language.make_preference_pairs(40, seed)
    ]


COMPLETION_SPLITS = make_completions(1), make_completions(2)


@cache
def train_with_template(template):
    """Return a model that memorized the first of COMPLETION_SPLITS, rendered with `template`."""
    tokenizer = tiny_language.build_tokenizer(True)
    texts = [
        tokenizer.apply_chat_template(text.messages, tokenize=False)
        if template == "chat"
        else template.format(prompt=text.prompt) + text.response
        for text in read_text_records(COMPLETION_SPLITS[0], "members")[0]
    ]
    return tiny_language.train_model(tiny_language.get_base_model(), texts, 25)


def audit_base_model(*splits, **options):
    return tiny_language.run_audit(tiny_language.get_base_model(), *splits, **LOSS_ONLY, **options)


def test_template_may_contain_completion_but_no_unknown_placeholder():
    splits = [tiny_language.make_preference_pairs(10, seed) for seed in (1, 2)]
    report = audit_base_model(*splits, template="Q: {prompt} {completion}.")
    assert report.result.model.template == "Q: {prompt} "
    with raises_code("invalid-template"):
        audit_base_model(*splits, template="{instruction}{prompt}")


@pytest.mark.parametrize(
    "template", ["chat", "{prompt}\n", ALPACA_TEMPLATE], ids=["chat", "newline", "alpaca"]
)
def test_training_template_is_inferred(template):
    model = train_with_template(template), tiny_language.build_tokenizer(True)
    result = leakmeter.audit(model, *COMPLETION_SPLITS, attacks=["loss"]).result
    assert (result.model.template, result.verdict) == (template, "leak")
    assert result.doubts == ["guessed-template", "no-reference", "attacks-left-out"]


def test_preference_pairs_use_concatenation_template():
    splits = [
        [
            {
                "prompt": entry["prompt"],
                "chosen": entry["completion"],
                "rejected": entry["completion"][::-1],
            }
            for entry in split
        ]
        for split in COMPLETION_SPLITS
    ]
    report = tiny_language.run_audit(train_with_template(ALPACA_TEMPLATE), *splits, **LOSS_ONLY)
    assert report.result.model.template in CONCATENATION_TEMPLATES


def test_conversations_require_template():
    splits = [
        [text.messages for text in read_text_records(split, "members")[0]]
        for split in COMPLETION_SPLITS
    ]
    model = train_with_template("{prompt}\n")
    with raises_code("missing-chat-template"):
        tiny_language.run_audit(model, *splits, **LOSS_ONLY)
    report = tiny_language.run_audit(model, *splits, template="{prompt}\\n", **LOSS_ONLY)
    assert report.verdict == "leak"


def test_degenerate_texts_are_scored_correctly_or_counted_as_skipped(auxiliary_models):
    degenerate_texts = [
        "",
        "  ",
        None,
        "a",
        "你好世界再见",
        f"{MEMBERS[0][:20]}{tiny_language.END} and on{tiny_language.END}",
        "ab \ud83d",
        "!?",
    ]
    splits = [*degenerate_texts, *MEMBERS[:12]], NON_MEMBERS[:12]
    model = train_with_template("{prompt}\n")
    report = tiny_language.run_audit(
        model, *splits, attacks="all", helpers=auxiliary_models, neighbors=2, references=2
    )
    scores = report.scores[report.scores["member"]].set_index("row")
    assert not report.result.get_attacks_by_status("failed")
    assert (report.result.data.too_short, list(scores.index)) == (4, list(range(4, 20)))
    assert any(warning.startswith("4 of the members") for warning in report.result.warnings)
    assert abs(scores["lowercase"][4]) == 1
    token_ids = tiny_language.build_tokenizer()(degenerate_texts[5])["input_ids"]
    mean_log_prob = tiny_language.compute_expected_log_probs(model, token_ids)[
        np.arange(len(token_ids) - 1), token_ids[1:]
    ].mean()
    assert abs(scores["loss"][5]) == pytest.approx(-mean_log_prob, rel=1e-4)
    with raises_code("too-few-scorable-records"):
        audit_base_model(list("abcdefghijkl"))


@pytest.fixture(scope="module")
def two_input_scores():
    return audit_base_model(MEMBERS, NON_MEMBERS).scores


@pytest.mark.parametrize(
    ("columns", "label"),
    [(("text", "Is Member"), None), (("input", "label"), None), (("text", "seen"), "seen")],
)
def test_membership_column_gives_same_scores_as_two_inputs(
    tmp_path, columns, label, two_input_scores
):
    rows = [
        dict(zip(columns, row, strict=True))
        for member, non_member in zip(MEMBERS, NON_MEMBERS, strict=True)
        for row in ((member, 1), (non_member, 0))
    ]
    path = tiny_language.write_jsonl(tmp_path / "all.jsonl", rows)
    scores = audit_base_model(path, None, label=label).scores
    assert list(scores["row"]) == [*range(0, 160, 2), *range(1, 160, 2)]
    assert scores.drop(columns="row").equals(two_input_scores.drop(columns="row"))


def test_class_label_or_mixed_membership_is_rejected():
    with raises_code("missing-non-members"):
        audit_base_model(
            [{"text": text, "label": index % 2} for index, text in enumerate(MEMBERS)], None
        )
    mixed = [{"text": text, "member": index % 2} for index, text in enumerate(MEMBERS)]
    with raises_code("mixed-membership"):
        audit_base_model(mixed)
