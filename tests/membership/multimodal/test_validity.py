"""A multimodal audit passes a safe model, and no broken audit of a leaking one."""

import copy
from functools import cache

import numpy as np
import pytest
import tiny_vision
import torch
from error_codes import raises_code
from PIL import Image
from tiny_vision import MEMBERS, NON_MEMBERS
from validity_checks import get_assumptions, get_failures

import leakmeter

PROMPT = "Describe this image."


def create_learnable_pairs(count, seed):
    """Return pairs whose caption names the image's brightness and hue, so that it generalizes."""
    rng = np.random.default_rng(seed)
    levels = rng.integers(4, size=(count, 3))
    pixels = 40 + 55 * levels[:, None, None] + rng.integers(-15, 16, size=(count, 16, 16, 3))
    return [
        (
            Image.fromarray(image.astype(np.uint8)),
            " ".join(
                [*(tiny_vision.WORDS[4 * axis + level] for axis, level in enumerate(row)), "na ne"]
            ),
        )
        for image, row in zip(pixels, levels, strict=True)
    ]


SAFE_SPLITS = create_learnable_pairs(80, 1), create_learnable_pairs(80, 2)


@cache
def train_safe_model(kind):
    return tiny_vision.train_model(kind, SAFE_SPLITS[0] + create_learnable_pairs(40, 3), steps=25)


def run_audit(kind, model=None, members=MEMBERS, non_members=NON_MEMBERS, **options):
    options = {
        "reference": tiny_vision.get_base_model(kind),
        "prompt": PROMPT,
        "fail_above": "auc=0.8",
    } | options
    return leakmeter.audit(
        model or tiny_vision.get_tuned_model(kind), members, non_members, **options
    )


def run_checks(kind, *arguments, **options):
    """Run the cheapest attack only. These tests read one check, and not the gate."""
    return run_audit(kind, *arguments, attacks="loss" if kind == "llava" else "cosine", **options)


def assert_failed(report, check_id, reason):
    assert get_failures(report)[check_id] == reason


def list_response_logs(output_directory):
    return list(output_directory.glob(".leakmeter-cache/*answers*"))


def rotate_texts(pairs):
    return [(image, pairs[index - 1][1]) for index, (image, _) in enumerate(pairs)]


@pytest.mark.parametrize("kind", ["clip", "llava"])
def test_safe_model_passes_with_stated_assumptions(kind):
    report = run_audit(kind, train_safe_model(kind), *(pairs[:40] for pairs in SAFE_SPLITS))
    assert (get_failures(report), report.result.gate.exit_code) == ({}, 0)
    assert "none of the non-members" in get_assumptions(report)
    if kind == "llava":  # 12 repeats, and 12 or 24 mismatched pairs.
        assert report.result.model.queries - 80 in (24, 36)


def test_leaking_model_passes_every_validity_check():
    report = run_audit("clip", None, MEMBERS[:20], NON_MEMBERS[:20])
    assert (report.verdict, get_failures(report)) == ("leak", {})


@pytest.mark.parametrize(("kind", "pair_count"), [("clip", 50), ("llava", 10)])
def test_texts_paired_with_wrong_images_fail_model_fit(kind, pair_count):
    splits = (rotate_texts(pairs[:pair_count]) for pairs in (MEMBERS, NON_MEMBERS))
    report = run_checks(kind, None, *splits)
    assert_failed(report, "model-fit", "misread")


def test_wrong_preprocessing_fails_model_fit():
    network, processor = tiny_vision.get_tuned_model("clip")
    processor = copy.deepcopy(processor)
    processor.image_processor.rescale_factor = 1 / 255**2
    assert_failed(run_checks("clip", (network, processor)), "model-fit", "misread")


def test_model_as_its_own_reference_fails_attack_coverage():
    model = train_safe_model("clip")
    report = run_checks("clip", model, *SAFE_SPLITS, reference=model)
    assert "no-reference" in report.result.doubts


def test_rounded_copy_as_reference_fails_training_set():
    network, processor = model = train_safe_model("clip")
    rounded = copy.deepcopy(network).to(torch.bfloat16).float(), processor
    report = run_checks("clip", model, *SAFE_SPLITS, reference=rounded)
    assert_failed(report, "training-set", "training-set-mismatch")


def test_model_refitted_on_both_sets_fails_training_set():
    report = run_audit(
        "clip",
        tiny_vision.train_model("clip", MEMBERS[:25] + NON_MEMBERS[:25]),
        MEMBERS[:25],
        NON_MEMBERS[:25],
    )
    assert (report.verdict, report.result.gate.exit_code) == ("inconclusive", 3)
    assert_failed(report, "training-set", "training-set-mismatch")


def test_guessed_prompt_fails_content_coverage():
    splits = (pairs[:10] for pairs in SAFE_SPLITS)
    report = run_checks("llava", train_safe_model("llava"), *splits, prompt=None)
    assert_failed(report, "content-coverage", "guessed-template")


@pytest.mark.parametrize("field", ["alt_text", "captions", "prompt"])
def test_unscored_text_fails_content_coverage(field):
    texts = iter(text for _, text in tiny_vision.make_pairs(160, 7))
    members, non_members = (
        [{"image": image, "text": text, field: next(texts)} for image, text in pairs]
        for pairs in SAFE_SPLITS
    )
    report = run_checks("clip", train_safe_model("clip"), members, non_members)
    assert_failed(report, "content-coverage", "unscored-content")


def test_image_in_both_sets_fails_disjoint_units():
    members, non_members = SAFE_SPLITS
    shared = [(image, text.replace("na ne", "ne na")) for image, text in members[:3]]
    report = run_checks("clip", train_safe_model("clip"), members, non_members + shared)
    assert_failed(report, "disjoint-units", "shared-units")


def test_reencoded_members_among_non_members_fail_disjoint_units():
    copies = [(image.point(lambda value: value ^ 1), text) for image, text in MEMBERS[:40]]
    report = run_checks("clip", None, MEMBERS, copies + NON_MEMBERS[:10])
    assert_failed(report, "disjoint-units", "shared-units")


def test_random_outputs_fail_stable_outputs():
    network, processor = copy.deepcopy(tiny_vision.get_tuned_model("clip"))
    rng = np.random.default_rng(0)
    network.visual_projection.register_forward_hook(
        lambda _, __, output: (
            output + 9 * output.std() * torch.tensor(rng.normal(size=output.shape)).float()
        )
    )
    report = run_checks("clip", (network, processor))
    assert_failed(report, "stable-outputs", "unstable-outputs")


def test_saved_responses_of_earlier_deployment_fail_stable_outputs(tmp_path):
    splits = MEMBERS[:12], NON_MEMBERS[:12]
    options = {"attacks": "reference-inference", "prompt": PROMPT, "out": tmp_path}
    options |= {"rate": 5000, "jobs": 1}
    with tiny_vision.run_vision_server(
        train_safe_model("llava"), uses_temperature=False, max_request_count=23
    ) as server:
        with raises_code("request-rejected") as error_info:
            leakmeter.audit(f"{server.root}/v1", *splits, **options)
        error_info.match("401")
        assert list_response_logs(tmp_path)
        server.model = tiny_vision.wrap_generative_model(tiny_vision.get_tuned_model("llava"))
        server.max_request_count = None
        report = leakmeter.audit(f"{server.root}/v1", *splits, **options)
    assert_failed(report, "stable-outputs", "unstable-outputs")
    assert not list_response_logs(tmp_path)
