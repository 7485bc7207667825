"""Models in skops and ONNX files give the same predictions as the original estimators."""

import numpy as np
import onnx
import pandas as pd
import pytest
import skops.io
import xgboost
from error_codes import raises_code
from onnx_export import FloatTensorType, StringTensorType, to_onnx
from sample_tables import (
    get_tpr,
    make_forest,
    make_noisy_splits,
    make_people_table,
    make_reviews,
    split_features_and_labels,
    train_people_model,
)
from sklearn.compose import make_column_transformer
from sklearn.ensemble import BaggingClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import SVC

import leakmeter
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import load_model

pytestmark = pytest.mark.usefixtures("shared_fits")

MEMBERS, NON_MEMBERS = [(X.astype("float32"), y) for X, y in make_noisy_splits()]


def compute_loss_scores(model, members=MEMBERS, non_members=NON_MEMBERS):
    return leakmeter.audit(model, members, non_members, attacks=["loss"], jobs=1).scores.loss


class FileCreatingPayload:
    """Creates the file `executed` when it is unpickled."""

    def __reduce__(self):
        return open, ("executed", "w")


def test_audit_does_not_load_a_pickle_without_trust_pickle(working_directory):
    pd.to_pickle(FileCreatingPayload(), "payload.pkl")
    with raises_code("untrusted-pickle"):
        leakmeter.audit("payload.pkl", "train.csv", "test.csv")
    assert not (working_directory / "executed").exists()


def test_npz_with_pickled_arrays_is_rejected(working_directory):
    np.savez("payload.npz", X=np.array([FileCreatingPayload()]), y=[0])
    with raises_code("unreadable-file"):
        leakmeter.audit(train_people_model(), "payload.npz", "test.csv")
    assert not (working_directory / "executed").exists()


@pytest.mark.parametrize(
    "model", [make_forest(), MLPClassifier(8, max_iter=5), xgboost.XGBClassifier(n_estimators=5)]
)
def test_skops_file_of_known_types_loads_without_trust_pickle(model, tmp_path):
    skops.io.dump(model.fit(*MEMBERS), tmp_path / "m.skops")
    target = load_model(tmp_path / "m.skops", ModelConfig()).target
    features = NON_MEMBERS[0]
    np.testing.assert_array_equal(target.answer(features).values, model.predict_proba(features))


def test_skops_pipeline_gives_equal_scores(working_directory, disable_tree_proxies):
    skops.io.dump(train_people_model(), "m.skops")
    files = "train.csv", "test.csv"
    assert compute_loss_scores("m.skops", *files).equals(
        compute_loss_scores(train_people_model(), *files)
    )


def test_skops_file_with_unknown_types_requires_trust_pickle(tmp_path):
    skops.io.dump(
        make_pipeline(FunctionTransformer(make_reviews), make_forest()), tmp_path / "m.skops"
    )
    with raises_code("untrusted-pickle") as error_info:
        compute_loss_scores(tmp_path / "m.skops")
    assert "sample_tables.make_reviews" in str(error_info.value)


def save_onnx(directory, *arguments, **options):
    (path := directory / "m.onnx").write_bytes(to_onnx(*arguments, **options).SerializeToString())
    return path


def test_onnx_classifier_is_audited(tmp_path):
    splits = [(X, np.array(["b", "a"])[y]) for X, y in (MEMBERS, NON_MEMBERS)]
    model = make_forest().fit(*splits[0])
    path = save_onnx(tmp_path, model, MEMBERS[0][:1])
    report = leakmeter.audit(path, *splits, jobs=1)
    expected = leakmeter.audit(model, *splits, attacks="loss,lira", references=2, jobs=1)
    np.testing.assert_allclose(np.exp(report.scores.loss), np.exp(expected.scores.loss), atol=1e-5)
    assert report.verdict == "leak"
    assert get_tpr(report) > 3 * get_tpr(report, "loss")


def test_onnx_regressor_with_a_fixed_batch_size_gives_equal_scores(tmp_path, disable_tree_proxies):
    splits = [(X, X[:, 0] + y) for X, y in (MEMBERS, NON_MEMBERS)]
    model = RandomForestRegressor(5).fit(*splits[0])
    path = save_onnx(tmp_path, model, initial_types=[("x", FloatTensorType([7, 10]))])
    np.testing.assert_allclose(
        compute_loss_scores(path, *splits), compute_loss_scores(model, *splits), atol=1e-4
    )


def test_onnx_model_with_named_inputs_validates_categories(working_directory, disable_tree_proxies):
    X, y = split_features_and_labels(make_people_table())
    columns = make_column_transformer((OneHotEncoder(), ["city"]), ("passthrough", ["age"]))
    model = make_pipeline(columns, make_forest()).fit(X[["age", "city"]], y)
    input_types = [("age", FloatTensorType([None, 1])), ("city", StringTensorType([None, 1]))]
    path = save_onnx(working_directory, model, initial_types=input_types)
    make_people_table().assign(city=X.city.str.lower()).to_csv("lower.csv")
    expected = np.exp(compute_loss_scores(model, "train.csv", "test.csv"))
    np.testing.assert_allclose(
        np.exp(compute_loss_scores(path, "lower.csv", "test.csv")), expected, atol=1e-5
    )
    make_people_table().replace("München", "Munich").to_csv("english.csv")
    with raises_code("unknown-categories") as error_info:
        compute_loss_scores(path, "english.csv", "test.csv")
    assert "Munich" in str(error_info.value)


@pytest.mark.parametrize("class_count", [2, 4])
def test_onnx_svm_scores_have_the_correct_sign(class_count, tmp_path, disable_tree_proxies):
    splits = [(X.astype("float32"), y) for X, y in make_noisy_splits(100, classes=class_count)]
    path = save_onnx(tmp_path, SVC(C=100, gamma=1).fit(*splits[0]), splits[0][0][:1])
    report = leakmeter.audit(path, *splits, attacks=["correctness"], jobs=1)
    assert report.result.model.on_members == 1


@pytest.mark.parametrize("zipmap", ["columns", True, False])
@pytest.mark.parametrize("classes", [["b", "a"], [30, 4, 200]])
@pytest.mark.parametrize(
    "model",
    [make_forest(3), MLPClassifier(4, max_iter=5), BaggingClassifier(n_estimators=2)],
    ids=lambda model: type(model).__name__,
)
def test_onnx_columns_follow_the_class_order(model, classes, zipmap, tmp_path):
    (X, y), _ = make_noisy_splits(60, classes=len(classes))
    model.fit(X := X.astype("float32"), np.array(classes)[y])
    path = save_onnx(tmp_path, model, X[:1], options={id(model): {"zipmap": zipmap}})
    predictions = load_model(path, ModelConfig()).target.answer(X)
    assert predictions.classes.tolist() == model.classes_.tolist()
    np.testing.assert_allclose(predictions.values, model.predict_proba(X), atol=1e-5)


def test_onnx_logits_are_selected_over_an_earlier_embedding_output(tmp_path, disable_tree_proxies):
    weights = LogisticRegression(fit_intercept=False).fit(*MEMBERS).coef_.T * [0, 1]
    graph = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        network (float[N, 10] x) => (float[N, 10] hidden, float[N, 2] head) {
            hidden = Relu(x)
            head = MatMul(x, weights)
        }""")
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weights), "weights"))
    onnx.save(graph, tmp_path / "m.onnx")
    np.testing.assert_allclose(
        compute_loss_scores(tmp_path / "m.onnx"),
        compute_loss_scores(lambda X: X @ weights),
        atol=1e-5,
    )
