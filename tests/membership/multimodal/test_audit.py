"""Audits of image-text models: saved models, a vision server, and the cost of one pass."""

import copy
import weakref
from collections import Counter

import accelerate
import pandas as pd
import peft
import pytest
from error_codes import raises_code
from sample_tables import get_attack_statuses, get_metrics
from tiny_vision import (
    MEMBERS,
    NON_MEMBERS,
    get_base_model,
    get_tuned_model,
    read_pairs,
    run_vision_server,
    save_model,
    wrap_generative_model,
    write_image_directory,
)

import leakmeter
from leakmeter.core.result import ValidityCheck, ValidityCheckId
from leakmeter.data.images import Pair, read_image_text_pairs
from leakmeter.membership.multimodal.extractors import IMAGE_BATCH_SIZE
from leakmeter.membership.multimodal.validity import MultimodalOutputChecker
from leakmeter.membership.validity import REPEAT_QUERY_COUNT
from leakmeter.models.vision import fine_tuning

PAIR_COUNT = 16
SPLITS = MEMBERS[:PAIR_COUNT], NON_MEMBERS[:PAIR_COUNT]
PROMPT = "Describe this image."


@pytest.fixture
def split_directories(tmp_path):
    return [
        write_image_directory(tmp_path / name, pairs)
        for name, pairs in zip(("in", "out"), SPLITS, strict=True)
    ]


@pytest.mark.parametrize("kind", ["clip", "llava", "vit-gpt2"])
def test_cli_scores_match_in_memory_objects(
    kind, split_directories, run_cli, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    model, reference = get_tuned_model(kind), get_base_model(kind)
    save_model(model, "tuned")
    save_model(reference[:1], "base")
    exit_code, output, _ = run_cli("audit tuned --members in --non-members out --reference base")
    assert (exit_code, output.split()[0]) == (0, "LEAK")
    scores = leakmeter.Report.load("leakmeter-report").scores["reference"]
    expected = leakmeter.audit(model, *SPLITS, reference=reference, attacks="reference").scores
    assert list(scores) == pytest.approx(list(expected["reference"]), abs=1e-4)
    html = (tmp_path / "leakmeter-report/report.html").read_text("utf-8")
    assert "sees the images" in html.partition('id="controls"')[2]
    assert MEMBERS[0][1] not in html


def test_saved_adapter_is_applied_to_its_base(tmp_path):
    base_directory = save_model(get_tuned_model("llava"), tmp_path / "base")
    network = type(get_tuned_model("llava")[0]).from_pretrained(base_directory)
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    peft.get_peft_model(network, config).save_pretrained(tmp_path / "adapter")
    options = {"reference": base_directory, "attacks": "reference"}
    report = leakmeter.audit(tmp_path / "adapter", *SPLITS, **options)
    assert report.scores["reference"].abs().min() > 0


def test_each_image_is_decoded_and_encoded_once_and_released(
    split_directories, tmp_path, monkeypatch
):
    decode_counts, call_counts, image_references = Counter(), Counter(), []
    decode_image = Pair.decode_image

    def decode_and_count(pair):
        decode_counts[pair.digest] += 1
        image_references.append(weakref.ref(image := decode_image(pair)))
        assert sum(reference() is not None for reference in image_references) <= IMAGE_BATCH_SIZE
        return image

    monkeypatch.setattr(Pair, "decode_image", decode_and_count)
    # The validity checks bypass the cache. test_validity.py counts their passes.
    skipped_checks = [
        ValidityCheck.create_not_applicable(check_id, "skipped") for check_id in ValidityCheckId
    ]
    monkeypatch.setattr(MultimodalOutputChecker, "run_checks", lambda _: skipped_checks)
    network, _ = model = get_tuned_model("llava")
    embedding = next(
        module for name, module in network.named_modules() if "patch_embedding" in name
    )
    options = {"reference": get_base_model("llava"), "out": tmp_path / "report"}
    image_count = 2 * PAIR_COUNT
    with (
        embedding.register_forward_pre_hook(
            lambda _, args: call_counts.update(images=len(args[0]))
        ),
        network.lm_head.register_forward_hook(lambda *_: call_counts.update(passes=1)),
    ):
        first_report = leakmeter.audit(model, *split_directories, **options)
        assert (set(decode_counts.values()), call_counts["images"]) == ({1}, image_count)
        # One pass scores the caption, and one batch generates at most 12 tokens.
        assert call_counts["passes"] <= image_count * (1 + 12)
        cached_report = leakmeter.audit(model, *split_directories, **options)
    assert (set(decode_counts.values()), call_counts["images"]) == ({1}, image_count)
    assert cached_report.scores.equals(first_report.scores)


@pytest.mark.parametrize("max_parameter_count", [10**9, 0], ids=["full", "lora"])
def test_fine_tuning_improves_copy_and_leaves_base_unchanged(max_parameter_count, monkeypatch):
    monkeypatch.setattr(fine_tuning, "MAX_VISION_FULL_TUNING_PARAMETERS", max_parameter_count)
    base_model = wrap_generative_model(get_tuned_model("llava"))
    pairs = read_pairs(NON_MEMBERS[:4])

    def compute_likelihood(model):
        with model.condition_on_image(pairs[0].decode_image(), PROMPT) as conditioned:
            return conditioned.score_tokens([pairs[0].text]).mean_log_probs[0]

    base_likelihood = compute_likelihood(base_model)
    model = fine_tuning.fine_tune_vision_language_model(base_model, pairs, PROMPT, 0, epochs=8)
    assert compute_likelihood(model) > base_likelihood + 1
    assert compute_likelihood(base_model) == base_likelihood


def test_darker_non_members_are_detected_as_shift():
    non_members = [(image.point(lambda value: value // 2), text) for image, text in NON_MEMBERS]
    result = leakmeter.audit(get_tuned_model("clip", "others"), MEMBERS, non_members).result
    assert (result.verdict, result.controls.shifted) == ("inconclusive", True)
    assert min(result.controls.results, key=lambda control: control.p_value).id == "blind-images"


def test_audit_without_reference_leaves_gate_undecided():
    report = leakmeter.audit(get_tuned_model("clip", "others"), MEMBERS, NON_MEMBERS)
    assert "no-reference" in report.result.doubts
    assert report.check(auc=0.9).exit_code == 3


def test_pairs_with_same_image_form_one_unit():
    splits = (
        [(image, text + suffix) for image, text in pairs[:12] for suffix in ("", " ba")]
        for pairs in SPLITS
    )
    report = leakmeter.audit(get_tuned_model("clip"), *splits, attacks="cosine")
    assert report.result.data.units == 24


def test_splits_may_mix_images_with_and_without_alpha():
    members = [(image.convert("RGBA"), text) for image, text in SPLITS[0][:4]] + SPLITS[0][4:]
    scores, expected = (
        leakmeter.audit(get_tuned_model("clip"), pairs, SPLITS[1], attacks="cosine").scores
        for pairs in (members, SPLITS[0])
    )
    assert list(scores["cosine"]) == pytest.approx(list(expected["cosine"]), abs=1e-4)


def test_truncated_image_stops_audit(split_directories):
    path = split_directories[0] / "3.png"
    path.write_bytes(path.read_bytes()[:70])
    with raises_code("unreadable-image"):
        leakmeter.audit(get_tuned_model("clip"), *split_directories)


def test_caption_table_may_have_any_name_and_optional_prompts(split_directories):
    paths = [directory / "captions.csv" for directory in split_directories]
    for path in paths:
        table = pd.read_json(path.with_name("metadata.jsonl"), lines=True)
        table["prompt"] = [None] + ["<image>\nba be"] * (PAIR_COUNT - 1)
        table.rename(columns={"file_name": "image"}).to_csv(path, index=False)
    pairs = read_image_text_pairs(paths[0], "members")[0]
    assert [pair.prompt for pair in pairs[:2]] == [None, "ba be"]
    report = leakmeter.audit(get_tuned_model("llava"), *paths, attacks="loss")
    assert report.result.family == "multimodal"


def test_text_only_model_is_rejected(split_directories, language_directory):
    with raises_code("not-an-image-text-model"):
        leakmeter.audit(language_directory / "base", *split_directories)


@pytest.mark.parametrize("uses_temperature", [True, False])
def test_vision_server_audit_runs_text_attacks_within_budget(uses_temperature):
    with run_vision_server(get_tuned_model("llava"), uses_temperature) as server:
        report = leakmeter.audit(f"{server.root}/v1", *SPLITS, rate=5000, budget=88)
    assert (report.verdict, server.request_count) == ("leak", 4 * PAIR_COUNT + REPEAT_QUERY_COUNT)
    assert get_metrics(report, "reference-inference").auc.value > 0.9
    statuses = get_attack_statuses(report)
    assert statuses["target-only"] == ("ran" if uses_temperature else "inconclusive")
    assert (statuses["image-only"], statuses["loss"]) == ("skipped", "skipped")


def test_offloaded_model_gives_same_scores_and_cannot_be_fine_tuned(tmp_path):
    network, processor = model = get_tuned_model("llava")
    offloaded_model = accelerate.disk_offload(copy.deepcopy(network), tmp_path, "cpu"), processor
    splits = MEMBERS[:10], NON_MEMBERS[:10]
    scores, expected = (
        leakmeter.audit(target, *splits).scores for target in (offloaded_model, model)
    )
    pd.testing.assert_frame_equal(scores, expected)
    options = {"reference": offloaded_model, "attacks": "temperature"}
    with raises_code("attack-unavailable") as error_info:
        leakmeter.audit(get_base_model("llava"), *splits, **options)
    error_info.match("temperature fine-tunes the reference")
