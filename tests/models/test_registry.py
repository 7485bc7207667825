"""The adapter registry selects an adapter for each source, or explains why there is none."""

import pickle

import joblib
import numpy as np
import pytest
from error_codes import raises_code
from extraction_targets import make_classification_data, train_logistic_model
from sklearn.linear_model import LogisticRegression

from leakmeter.models import registry
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import LANGUAGE, ObjectAdapter, find_adapter, load_model

pytestmark = pytest.mark.unit
FEATURES = make_classification_data()[0]
MODEL = train_logistic_model()
TRUSTING_CONFIG = ModelConfig(trust_pickle=True)


class FileCreatingPayload:
    """Creates `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch, tmp_path):
    """Undo the additions to `sys.path` from loading a pickle or `module:object`."""
    monkeypatch.syspath_prepend(tmp_path)


def install_adapter(monkeypatch, adapter):
    monkeypatch.setattr(registry, "load_plugins", lambda group: [("the plug-in example", adapter)])


def test_file_with_an_unknown_suffix_is_rejected_by_name(tmp_path):
    (path := tmp_path / "model.h5").touch()
    with raises_code("unknown-model-format") as error_info:
        load_model(path, TRUSTING_CONFIG)
    assert str(path) in str(error_info.value)


@pytest.mark.parametrize("filename", ["model.joblib", "model.onnx", "model"])
@pytest.mark.parametrize("convert_path", [str, lambda path: path], ids=["str", "path"])
def test_missing_file_is_rejected_by_name(filename, convert_path, tmp_path):
    with raises_code("model-not-found") as error_info:
        load_model(convert_path(tmp_path / filename), TRUSTING_CONFIG)
    assert str(tmp_path / filename) in str(error_info.value)


@pytest.mark.parametrize(
    "source", [None, 42, {"weight": "secret"}, LogisticRegression], ids=lambda x: type(x).__name__
)
def test_object_that_is_not_a_model_is_rejected_by_type(source):
    with raises_code("not-a-model") as error_info:
        load_model(source, ModelConfig())
    assert type(source).__name__ in str(error_info.value)
    assert "secret" not in str(error_info.value)


def test_file_that_contains_no_model_is_rejected(tmp_path):
    joblib.dump({"model": MODEL}, path := tmp_path / "bundle.joblib")
    with raises_code("not-a-model"):
        load_model(path, TRUSTING_CONFIG)


def test_truncated_file_is_rejected_by_name(tmp_path):
    (path := tmp_path / "model.pkl").write_bytes(pickle.dumps(MODEL)[:100])
    with raises_code("unreadable-model") as error_info:
        load_model(path, TRUSTING_CONFIG)
    assert str(path) in str(error_info.value)


def test_pickle_is_not_loaded_without_trust_pickle(tmp_path):
    marker_path = tmp_path / "executed"
    (path := tmp_path / "payload.pkl").write_bytes(pickle.dumps(FileCreatingPayload(marker_path)))
    with raises_code("untrusted-pickle"):
        load_model(path, ModelConfig())
    assert not marker_path.exists()


def test_estimator_function_file_and_import_name_give_equal_predictions(tmp_path):
    joblib.dump(MODEL, path := tmp_path / "model.JOBLIB")
    (module_path := tmp_path / "registry_example.py").write_text(
        f"import joblib\nmodel = joblib.load({str(path)!r})"
    )
    for source in (MODEL, MODEL.predict_proba, path, f"{module_path}:model"):
        predictions = load_model(source, TRUSTING_CONFIG).target.answer(FEATURES)
        np.testing.assert_allclose(predictions.values, MODEL.predict_proba(FEATURES))


def test_target_is_returned_without_another_wrapper():
    target = load_model(MODEL, ModelConfig()).target
    assert load_model(target, ModelConfig()).target is target


@pytest.mark.parametrize(
    "select_outputs", [lambda p, X: (p, X), lambda p, X: {"x": X, "probabilities": p}]
)
def test_function_may_return_additional_arrays(select_outputs):
    loaded = load_model(lambda X: select_outputs(MODEL.predict_proba(X), X), ModelConfig())
    np.testing.assert_array_equal(
        loaded.target.answer(FEATURES).values, MODEL.predict_proba(FEATURES)
    )


def test_plugin_adapter_precedes_the_fallbacks_of_its_kind_only(monkeypatch):
    target = load_model(MODEL.predict, ModelConfig()).target
    assert find_adapter(MODEL) is None
    install_adapter(monkeypatch, ObjectAdapter(lambda source: source is MODEL, lambda *_: target))
    assert load_model(MODEL, ModelConfig()).target is target
    assert find_adapter(MODEL, LANGUAGE) is None


def test_source_that_matches_two_adapters_is_rejected(monkeypatch, tmp_path):
    (path := tmp_path / "model.onnx").touch()
    install_adapter(monkeypatch, ObjectAdapter(lambda _: True, lambda model, _: model))
    with raises_code("ambiguous-adapter") as error_info:
        load_model(path, ModelConfig())
    assert "the plug-in example" in str(error_info.value)
