"""All attacks run on the captioning architectures that the attack contract does not use."""

from functools import cache

import pytest
import tiny_vision
from sample_tables import get_attack_statuses, get_metrics

import leakmeter
from leakmeter.models.language.auxiliary import AuxiliaryModels

MEMBERS, NON_MEMBERS = tiny_vision.MEMBERS[:24], tiny_vision.NON_MEMBERS[:24]


@cache
def train_matcher():
    """Return a dual encoder that matches images and texts equally well in both sets."""
    return tiny_vision.train_model("clip", MEMBERS + NON_MEMBERS)


def reverse_words(_auxiliary_models, texts):
    return [" ".join(text.split()[::-1]) for text in texts]


@pytest.mark.parametrize("kind", ["blip", "vit-gpt2"])
def test_all_attacks_run_on_captioner_and_m4i_finds_leak(kind, monkeypatch):
    def train_shadow_model(pairs, seed):
        return tiny_vision.train_model(kind, [(pair["image"], pair["text"]) for pair in pairs])

    monkeypatch.setattr(AuxiliaryModels, "generate_paraphrases", reverse_words)
    report = leakmeter.audit(
        tiny_vision.get_tuned_model(kind),
        MEMBERS,
        NON_MEMBERS,
        train=train_shadow_model,
        reference=tiny_vision.get_base_model(kind),
        helpers={"match": train_matcher()},
        attacks=["all"],
    )
    assert report.verdict == "leak"
    assert "failed" not in get_attack_statuses(report).values()
    for attack_id in ("m4i-metric", "m4i-feature"):
        assert get_metrics(report, attack_id).auc.value > 0.7
