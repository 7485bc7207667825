"""Models that are too large for one device."""

import copy

import accelerate
import numpy as np
import pytest
import tiny_language
from error_codes import raises_code

from leakmeter.models.config import TOO_LARGE_TO_FINE_TUNE_MESSAGE
from leakmeter.models.language.fine_tuning import fine_tune_language_model
from leakmeter.models.language.local import LocalLanguageModel
from leakmeter.models.language.passage import Passage
from leakmeter.models.networks.devices import infer_device_map


def test_device_map_uses_only_the_devices_that_the_model_needs():
    model = tiny_language.build_untrained_model(num_hidden_layers=8)
    byte_count = model.get_memory_footprint()
    assert infer_device_map(model, {0: byte_count, 1: 2 * byte_count, "cpu": 9 * byte_count}) == {
        "": 1
    }
    for fraction, expected_devices in ((0.9, {0, 1}), (0.4, {0, 1, "cpu"})):
        device_map = infer_device_map(
            model, {0: fraction * byte_count, 1: fraction * byte_count, "cpu": 0}
        )
        assert set(device_map.values()) == expected_devices
        assert not [name for name in device_map if "self_attn" in name or "mlp" in name]


def offload_submodule(model, submodule_name, directory):
    """Return a copy with one submodule offloaded to disk, which substitutes for a second device."""
    offloaded_model = copy.deepcopy(model)
    names = ["embed_tokens", "layers.0", "layers.1", "norm", "rotary_emb"]
    device_map = dict.fromkeys([*(f"model.{name}" for name in names), "lm_head"], "cpu")
    accelerate.dispatch_model(
        offloaded_model, device_map | {submodule_name: "disk"}, offload_dir=directory
    )
    assert next(offloaded_model.get_submodule(submodule_name).parameters()).is_meta
    return offloaded_model


def test_offloaded_reference_is_not_fine_tuned(tmp_path):
    offloaded_model = offload_submodule(tiny_language.get_base_model(), "lm_head", tmp_path)
    for attack in ("lira", "spv", "wel-align"):
        with raises_code("attack-unavailable") as error_info:
            tiny_language.run_audit(reference=offloaded_model, attacks=attack)
        assert f"{attack} {TOO_LARGE_TO_FINE_TUNE_MESSAGE}" in str(error_info.value)
    with raises_code("too-large-to-fine-tune"):  # On a cluster, only the worker can detect this.
        fine_tune_language_model(
            LocalLanguageModel(offloaded_model, tiny_language.build_tokenizer(), "base"),
            [Passage.from_text("a b")],
            0,
        )
    options = {
        "train": lambda texts, seed: tiny_language.train_model(
            tiny_language.get_base_model(), texts, 1, seed
        ),
        "references": 2,
    }
    assert (
        "lira"
        in tiny_language.run_audit(reference=offloaded_model, attacks="lira", **options).scores
    )


@pytest.fixture(scope="module")
def expected():
    return tiny_language.run_audit(attacks="reference,recall")


@pytest.mark.parametrize("submodule_name", ["model.layers.1", "model.embed_tokens", "lm_head"])
def test_offloaded_model_gives_equal_scores(submodule_name, expected, tmp_path):
    offloaded_model = offload_submodule(tiny_language.get_tuned_model(), submodule_name, tmp_path)
    actual = tiny_language.run_audit(offloaded_model, attacks="reference,recall")
    np.testing.assert_allclose(actual.scores["reference"], expected.scores["reference"], atol=1e-4)
    assert actual.scores["recall"].corr(expected.scores["recall"]) > 0.999
    assert actual.result.provenance.inputs["model"] == expected.result.provenance.inputs["model"]
