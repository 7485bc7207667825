"""The signals and scores of multimodal attacks, against direct calls and hand-computed values."""

import numpy as np
import pytest
import tiny_vision
import torch
from tiny_vision import MEMBERS, NON_MEMBERS

import leakmeter
from leakmeter.attacks import PairSignals, Reading, load_attack_catalog
from leakmeter.membership.multimodal.attacks.learned import select_pseudo_members
from leakmeter.membership.multimodal.extractors import (
    augment_image,
    compute_top_fraction_mean,
    get_sampling_specs,
)
from leakmeter.membership.multimodal.signals import compute_padded_rouge_2


@pytest.mark.parametrize("kind", ["llava", "blip", "vit-gpt2"])
def test_log_probs_captions_and_entropy_match_direct_model_calls(kind):
    model, processor = tiny_vision.get_tuned_model(kind)
    adapter, (image, text) = tiny_vision.wrap_generative_model((model, processor)), NON_MEMBERS[0]
    with adapter.condition_on_image(image, "Describe this image.") as conditioned:
        log_probs = conditioned.score_tokens([text])["log_p"]
        captions, entropies = conditioned.generate_texts([0, 3], 8, np.random.default_rng(0))
    batch = tiny_vision.build_batch(kind, [(image, text)])
    with torch.no_grad():
        logits = model(**batch).logits[0, slice(-6, None) if kind == "vit-gpt2" else slice(-7, -1)]
        greedy_ids = model.generate(**conditioned.inputs, max_new_tokens=8, do_sample=False)
    expected_log_probs = logits.log_softmax(1)[range(6), batch["labels"][0, -6:]]
    assert log_probs == pytest.approx(expected_log_probs.numpy(), abs=1e-4)
    expected_entropy = 2 * logits[0].softmax(0).sqrt().sum().log().item()
    assert entropies[0] == pytest.approx(expected_entropy, abs=1e-4)
    assert processor.tokenizer.decode(greedy_ids[0], skip_special_tokens=True).endswith(captions[0])
    assert captions[0] != captions[1]
    assert adapter.encoded_image_count == 1


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_cosine_and_aea_match_direct_model_calls(kind):
    model, (image, text) = tiny_vision.train_model(kind, MEMBERS[:10], 5), MEMBERS[0]
    scores = leakmeter.audit(model, MEMBERS[:10], NON_MEMBERS[:10], attacks="cosine,aea").scores
    pairs = [(variant, text) for variant in (image, *augment_image(image))]
    with torch.no_grad():
        outputs = model[0](**tiny_vision.build_batch(kind, pairs))
    cosine, *augmented_cosines = (outputs.image_embeds * outputs.text_embeds).sum(1).tolist()
    expected_aea = 5 * cosine - sum(augmented_cosines)
    assert (scores.cosine[0], scores.aea[0]) == pytest.approx((cosine, expected_aea), abs=1e-5)


def test_caption_attacks_match_hand_computed_rouge():
    pairs = tiny_vision.read_pairs([(MEMBERS[0][0], "a b c")])
    signal_names = {"cold", "hot", "repeats"}
    captions_by_temperature = {0.1: "a b c", 1.6: "a x y"}
    captions = [
        captions_by_temperature.get(temperature, "a b c" if sample_index else "x")
        for temperature, sample_index in get_sampling_specs(signal_names)
    ]
    reading = Reading(pairs, signal_names, {"captions": np.array([captions])})
    signals = PairSignals(pairs=pairs, target_reading=reading, units=None, known=None, seed=0)
    expected = {"reference-inference": 1, "target-only": 0.75, "image-only": 0.6}
    catalog = load_attack_catalog("multimodal")
    assert {attack_id: catalog[attack_id].score(signals)[0] for attack_id in expected} == expected
    assert compute_padded_rouge_2(["frog"], ["frog"]) == 1


@pytest.mark.parametrize(("value_count", "expected"), [(20, 18.5), (3, 2)])
def test_top_fraction_mean_uses_at_least_one_value(value_count, expected):
    assert compute_top_fraction_mean(np.arange(float(value_count)), 0.1) == expected


def test_pseudo_members_exceed_non_member_z_threshold():
    cosines = np.array([-1, 1, 1.4, *[1.6] * 6, 0])
    is_pseudo_member = select_pseudo_members(cosines, np.arange(10) < 2)
    assert list(np.flatnonzero(is_pseudo_member)) == [3, 4, 5, 6, 7, 8]
