"""Audits of torch modules, including those that return several tensors."""

import inspect
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from error_codes import raises_code
from sample_tables import get_attack_statuses, get_metrics, make_noisy_splits
from torch import nn
from transformers.modeling_outputs import SequenceClassifierOutput

import leakmeter
from leakmeter.models.networks.devices import use_onednn_matmul

pytestmark = pytest.mark.usefixtures("shared_fits")

MEMBERS, NON_MEMBERS = make_noisy_splits(200)


def fit_network(model, X, y, compute_loss):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(120):
        optimizer.zero_grad()
        compute_loss(model(torch.as_tensor(X, dtype=torch.float32)), torch.as_tensor(y)).backward()
        optimizer.step()
    return model


def build_dense_network(output_count, seed):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(10, 64), nn.ReLU(), nn.Dropout(0.05), nn.Linear(64, output_count)
    )


def train_two_logits(X, y, seed):
    return fit_network(build_dense_network(2, seed), X, y, nn.functional.cross_entropy)


def train_one_logit(X, y, seed):
    compute_loss = nn.functional.binary_cross_entropy_with_logits
    return fit_network(
        build_dense_network(1, seed), X, y, lambda output, y: compute_loss(output[:, 0], y.float())
    )


def train_one_probability(X, y, seed):
    return nn.Sequential(train_one_logit(X, y, seed), nn.Sigmoid())


def train_regressor(X, y, seed):
    return fit_network(
        build_dense_network(1, seed), X, y, lambda output, y: (output[:, 0] - y).pow(2).mean()
    )


def train_convolutional_network(X, y, seed):
    assert isinstance(X, torch.Tensor)
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(256, 3)
    return fit_network(nn.Sequential(*layers), X, y, nn.functional.cross_entropy)


def assert_leak_detected(train, members, non_members):
    model = train(*members, 0)
    report = leakmeter.audit(model, members, non_members, train=train, references=4, jobs=1)
    assert (report.verdict, get_attack_statuses(report)["learned"]) == ("leak", "ran")
    assert get_metrics(report, "learned").auc.value > 0.65
    assert model.training, "the audit must restore the training mode"
    return report


@pytest.mark.parametrize("train", [train_two_logits, train_one_logit, train_one_probability])
def test_classifier_is_audited(train):
    assert assert_leak_detected(train, MEMBERS, NON_MEMBERS).result.model.on_members > 0.9


def test_regressor_is_audited():
    rng = np.random.default_rng(0)
    splits = [(X, rng.normal(size=200)) for X, _ in (MEMBERS, NON_MEMBERS)]
    assert assert_leak_detected(train_regressor, *splits).result.model.gives == "values"


def test_image_tensors_are_audited():
    torch.manual_seed(0)
    assert_leak_detected(
        train_convolutional_network,
        *((torch.rand(120, 3, 10, 10), torch.randint(3, (120,))) for _ in "ab"),
    )


def test_one_hot_labels_are_supported():
    splits = [(X, np.eye(2, dtype="float32")[y]) for X, y in (MEMBERS, NON_MEMBERS)]
    assert assert_leak_detected(train_two_logits, *splits).result.model.gives == "probabilities"


def test_cli_audits_a_saved_module_with_a_train_function(working_directory, run_cli, stub_html):
    functions = map(inspect.getsource, (fit_network, build_dense_network, train_two_logits))
    Path("torch_training.py").write_text(
        "\n".join(["import torch", "from torch import nn", *functions])
    )
    torch.save(train_two_logits(*MEMBERS, 0), "model.pt")
    for name, (X, y) in (("a.csv", MEMBERS), ("b.csv", NON_MEMBERS)):
        pd.DataFrame(X).add_prefix("x").assign(label=y).to_csv(name)
    status, output, _ = run_cli(
        "audit model.pt --trust-pickle --members a.csv --non-members b.csv --device cpu "
        "--train torch_training:train_two_logits --references 4 --jobs 2"
    )
    assert (status, output[:4]) == (0, "LEAK")
    assert leakmeter.Report.load("leakmeter-report").result.headline.attacks == ["learned"]


@pytest.mark.parametrize("width", [8, 512])
def test_onednn_matmul_gives_equal_results_and_skips_small_models(width):
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(width, width + 1), torch.randn(2, 100, width)

    def compute_products():
        return layer(rows), torch.addmm(layer.bias, rows.flatten(0, 1), layer.weight.T)

    with torch.no_grad(), use_onednn_matmul(rows.device, layer.parameters()) as mode:
        onednn_products = compute_products()
    torch.testing.assert_close(onednn_products, compute_products())
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    assert (mode is not None) == (has_avx512 and width == 512)


class MultiOutputNetwork(nn.Module):
    def __init__(self, network, pack_outputs):
        super().__init__()
        self.body, self.head, self.pack_outputs = network[:-1], network[-1], pack_outputs

    def forward(self, batch):
        features = self.body(batch)
        return self.pack_outputs(self.head(features), features)


@pytest.fixture(scope="module")
def network():
    return train_two_logits(*MEMBERS, 0)


def compute_loss_scores(model):
    return leakmeter.audit(model, MEMBERS, NON_MEMBERS, attacks=["loss"], jobs=1).scores.loss


@pytest.fixture(scope="module")
def expected_loss_scores(network):
    return compute_loss_scores(network)


OUTPUT_PACKERS = {
    "features-first": lambda logits, features: (features, logits),
    "list": lambda logits, features: [logits, features],
    "dict": lambda logits, features: {"hidden": features, "out": logits, "loss": logits.sum()},
    "model-output": lambda logits, features: SequenceClassifierOutput(
        logits=logits, hidden_states=(features,)
    ),
    "same-width": lambda logits, features: (features[:, :2], logits),
    "labels-and-norms": lambda logits, features: (logits.argmax(1), features.norm(dim=1), logits),
}


@pytest.mark.parametrize("name", OUTPUT_PACKERS)
def test_output_that_matches_the_task_is_selected(
    name, network, expected_loss_scores, disable_tree_proxies
):
    assert compute_loss_scores(MultiOutputNetwork(network, OUTPUT_PACKERS[name])).equals(
        expected_loss_scores
    )


def test_reference_models_and_gradients_use_the_selected_output(network):
    def train(X, y, seed):
        return MultiOutputNetwork(train_two_logits(X, y, seed), OUTPUT_PACKERS["features-first"])

    module = MultiOutputNetwork(network, OUTPUT_PACKERS["features-first"])
    options = {"attacks": ["lira"], "references": 2, "jobs": 1}
    actual = leakmeter.audit(module, MEMBERS, NON_MEMBERS, train=train, **options)
    expected = leakmeter.audit(network, MEMBERS, NON_MEMBERS, train=train_two_logits, **options)
    pd.testing.assert_frame_equal(actual.scores, expected.scores)
    actual, expected = (
        leakmeter.invert(model, MEMBERS, attacks=["white-box"], budget=200).reconstructions
        for model in (module, network)
    )
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("pack_outputs", "code", "pattern"),
    [
        (lambda _, features: features, "output-too-wide", r"shape \(400, 64\).*2 classes"),
        (
            lambda _, features: (features, features[:, 9:]),
            "no-matching-output",
            r"\(200, 64\).*\(200, 55\)",
        ),
        (
            lambda logits, _: {"loss": logits.sum()},
            "invalid-output-shape",
            r"output.loss of shape \(\)",
        ),
    ],
)
def test_outputs_that_do_not_match_the_task_are_rejected(pack_outputs, code, pattern, network):
    with raises_code(code) as error_info:
        compute_loss_scores(MultiOutputNetwork(network, pack_outputs))
    error_info.match(pattern)


def test_wide_head_with_unused_classes_is_accepted(disable_tree_proxies):
    model = fit_network(build_dense_network(50, 0), *MEMBERS, nn.functional.cross_entropy)
    report = leakmeter.audit(model, MEMBERS, NON_MEMBERS, attacks=["loss"], jobs=1)
    assert report.result.model.on_members > 0.9
