"""The validity checks of language models: valid audits pass them, and broken ones fail."""

import copy

import peft
import pytest
import torch
import transformers
from tiny_language import (
    CUSTOM_TEMPLATE,
    MEMBERS,
    NON_MEMBERS,
    TEMPLATED_SETS,
    UNRELATED_TEXTS,
    WORDS,
    build_tokenizer,
    get_base_model,
    get_generalizing_model,
    get_memorizing_model,
    get_templated_model,
    get_tuned_model,
    make_preference_pairs,
    make_sentences,
    run_audit,
    train_model,
    with_tokenizer,
)
from validity_checks import get_failures

import leakmeter
from leakmeter.core.result import ValidityCheckId

UNSEEN_SETS = make_sentences(120, 11), make_sentences(120, 12)


def split_into_pairs(texts):
    splits = ((text, text.index(" ", 20)) for text in texts)
    return [{"prompt": text[:index], "completion": text[index + 1 :]} for text, index in splits]


def build_chats(texts, **assistant_fields):
    return [
        [
            {"role": "user", "content": pair["prompt"]},
            {"role": "assistant", "content": pair["completion"], **assistant_fields},
        ]
        for pair in split_into_pairs(texts)
    ]


@pytest.mark.parametrize("command", [leakmeter.audit, leakmeter.memorization])
def test_valid_audit_passes_every_check(command):
    report = command(
        with_tokenizer(get_generalizing_model()),
        *UNSEEN_SETS,
        reference=get_base_model(),
    )
    statuses = {check.id: check.status for check in report.result.checks}
    assert statuses == dict.fromkeys(ValidityCheckId, "passed") | {
        "disjoint-units": "not-applicable"
    }


def test_model_fit_fails_for_permuted_vocabulary_or_uppercased_texts():
    permuted_model = copy.deepcopy(get_tuned_model())
    with torch.no_grad():
        permuted_model.lm_head.weight.copy_(permuted_model.lm_head.weight.roll(7, 0))
    upper_case_sets = ([text.upper() for text in texts] for texts in (MEMBERS, NON_MEMBERS))
    for report in (
        run_audit(permuted_model, attacks="loss"),
        run_audit(None, *upper_case_sets, attacks="loss"),
    ):
        assert get_failures(report)["model-fit"] == "misread"


def test_model_fit_fails_for_a_tokenizer_that_lacks_the_words():
    tokenizer = copy.deepcopy(build_tokenizer())
    tokenizer.unk_token = "<|mask|>"
    sets = ([text.replace(" ", "<|mask|>") for text in texts] for texts in UNSEEN_SETS)
    report = leakmeter.audit((get_tuned_model(), tokenizer), *sets, attacks="loss")
    assert get_failures(report)["model-fit"] == "misread"
    assert "unknown token" in report.result.failed_checks[0].measured


def test_stable_outputs_fails_for_a_randomized_local_model():
    model = copy.deepcopy(get_generalizing_model())
    model.model.norm.register_forward_hook(lambda _, __, hidden: torch.dropout(hidden, 0.2, True))
    report = run_audit(model, *UNSEEN_SETS, attacks="loss")
    assert get_failures(report)["stable-outputs"] == "unstable-outputs"


@pytest.mark.parametrize(
    ("build_arguments", "expected_text"),
    [
        (
            lambda: (
                copy.deepcopy(get_base_model()).bfloat16(),
                MEMBERS,
                UNRELATED_TEXTS,
            ),
            "no better than",
        ),
        (lambda: (get_memorizing_model(), *UNSEEN_SETS), "above its accuracy"),
        (
            lambda: (get_memorizing_model(), MEMBERS[:40], MEMBERS[40:]),
            "trained on both sets",
        ),
    ],
    ids=["the base itself", "trained on neither set", "trained on both sets"],
)
def test_training_set_fails_and_no_leak_is_claimed(build_arguments, expected_text):
    report = run_audit(*build_arguments())
    (check,) = (check for check in report.result.failed_checks if check.id == "training-set")
    # The three causes share a reason, so only the measurement identifies each.
    assert (check.reason, expected_text in check.measured) == ("training-set-mismatch", True)
    assert (report.verdict, report.check("auc=0.9").exit_code) == ("inconclusive", 3)


def test_training_set_fails_for_a_reference_that_saw_the_members():
    checkpoint = train_model(get_tuned_model(), MEMBERS, 1, rate=1e-4)
    report = run_audit(checkpoint, reference=get_tuned_model(), attacks="loss")
    (check,) = (check for check in report.result.failed_checks if check.id == "training-set")
    assert "reference fits the members" in check.measured


@pytest.mark.parametrize("command", [leakmeter.audit, leakmeter.memorization])
def test_inferred_template_fails_content_coverage_until_specified(command):
    arguments = (
        with_tokenizer(get_generalizing_model()),
        *map(split_into_pairs, UNSEEN_SETS),
    )
    report = command(*arguments, reference=get_base_model())
    assert get_failures(report) == {"content-coverage": "guessed-template"}
    assert any('"{prompt} "' in step for step in report.result.next_steps)
    report = command(*arguments, reference=get_base_model(), template="{prompt} ")
    assert get_failures(report) == {}


def test_guessed_template_that_hides_extraction_leaves_gate_undecided():
    def run_memorization(**options):
        model = with_tokenizer(get_templated_model())
        return leakmeter.memorization(model, *TEMPLATED_SETS, **options)

    assert run_memorization().check("extracted=0.3").exit_code == 3
    report = run_memorization(template=CUSTOM_TEMPLATE)
    assert (report.check("extracted=0.3").exit_code, get_failures(report)) == (1, {})


IMAGE_PARTS = [{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {"url": "a"}}]


@pytest.mark.parametrize(
    ("build_sets", "expected_text"),
    [
        (lambda sets: [build_chats(texts, thinking="Hm.") for texts in sets], "omits 'thinking'"),
        (lambda sets: [build_chats(texts, content=IMAGE_PARTS) for texts in sets], "not text"),
        (
            lambda sets: [sets[0] + make_preference_pairs(2, 1), sets[1]],
            "rejected responses",
        ),
        (
            lambda sets: [[{"text": text, "notes": text[::-1]} for text in sets[0]], sets[1]],
            "'notes'",
        ),
    ],
)
def test_content_coverage_fails_for_unscored_content(build_sets, expected_text):
    sets = build_sets([texts[:20] for texts in UNSEEN_SETS])
    report = run_audit(None, *sets, chat=True, template="chat", attacks="loss")
    (check,) = (check for check in report.result.failed_checks if check.id == "content-coverage")
    assert (check.reason, expected_text in check.measured) == ("unscored-content", True)


def test_memorization_fails_disjoint_units_for_customers_in_both_sets():
    sets = [
        [{"text": text, "customer": f"c{index % 30}"} for index, text in enumerate(texts)]
        for texts in UNSEEN_SETS
    ]
    report = leakmeter.memorization(
        with_tokenizer(get_generalizing_model()),
        *sets,
        reference=get_base_model(),
    )
    assert get_failures(report) == {"disjoint-units": "shared-units"}
    assert report.check("extracted=0.5").exit_code == 3


def test_secrets_that_both_sets_share_are_compared_with_the_reference():
    contacts = [f"{name} tel 212-555-{index + 1000} ok" for index, name in enumerate(WORDS[:16])]
    model = train_model(get_base_model(), contacts, 100)
    sets = [
        [f"{contact} {text}" for contact, text in zip(contacts, texts, strict=False)]
        for texts in UNSEEN_SETS
    ]
    result = leakmeter.memorization(with_tokenizer(model), *sets, reference=get_base_model()).result
    phones = result.secrets["phone number"]
    assert (phones.members.hits > 12, phones.non_members.of, phones.reference.hits) == (True, 0, 0)
    assert result.verdict == "leak"


@pytest.mark.parametrize("initialization", ["pissa", "olora"])
def test_adapter_that_modifies_base_weights_uses_original_base_as_reference(
    initialization, language_directory, tmp_path
):
    def train_adapter(base):
        config = peft.LoraConfig(
            target_modules="all-linear", init_lora_weights=initialization, task_type="CAUSAL_LM"
        )
        return train_model(peft.get_peft_model(base, config), MEMBERS, 1)

    adapter = train_adapter(
        transformers.AutoModelForCausalLM.from_pretrained(language_directory / "base")
    )
    adapter.save_pretrained(tmp_path)
    expected = run_audit(adapter, attacks="reference").scores["reference"]
    for model in (adapter, tmp_path):
        scores = leakmeter.audit(model, MEMBERS, NON_MEMBERS, attacks="reference").scores
        assert scores["reference"].to_numpy() == pytest.approx(expected, abs=1e-3)
    report = run_audit(
        train_adapter(copy.deepcopy(get_base_model())), reference=None, attacks="loss"
    )
    assert get_failures(report)["attack-coverage"] == "no-reference"
    assert "changed the weights of its base" in " ".join(report.result.warnings)


@pytest.mark.parametrize("command", [leakmeter.audit, leakmeter.memorization])
@pytest.mark.parametrize(("encoding", "expected_reason"), [(None, "misread"), ("cp1252", None)])
def test_guessed_encoding_fails_content_coverage(command, encoding, expected_reason, tmp_path):
    texts = [f"{MEMBERS[0]} £5", *MEMBERS[1:]]
    (path := tmp_path / "members.txt").write_text("\n".join(texts), "cp1252")
    model = get_tuned_model(), build_tokenizer()
    report = command(model, path, NON_MEMBERS, reference=get_base_model(), encoding=encoding)
    reasons = {check.id: check.reason for check in report.result.checks}
    assert reasons["content-coverage"] == expected_reason
