"""The cases that `snapshots.py` records. They use only leakmeter's documented API and commands.

Each case runs in an empty working directory, and everything that it writes under `output` is
recorded. `run_<group>_<case>` is registered as `<group>-<case>`. Cases that need torch import it
themselves, so that the other groups start quickly.
"""

import io
import json
import runpy
import shlex
import sys
import zlib
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import snapshot_inputs as inputs
from loopback import serve_json
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import leakmeter

CASES = {}
OUTPUT_DIRECTORY = Path("output")
REPORT_DIRECTORY = OUTPUT_DIRECTORY / "report"
OPTIONS = {"seed": 0, "jobs": 1, "out": REPORT_DIRECTORY}
FLAGS = f"--seed 0 --jobs 1 --out {REPORT_DIRECTORY}"
REQUESTS_PER_SECOND = 100_000


def register_case(function):
    CASES[function.__name__.removeprefix("run_").replace("_", "-")] = function
    return function


def write_json(name, value):
    (OUTPUT_DIRECTORY / f"{name}.json").write_text(json.dumps(value, indent=2))


def invoke_command(command_line, name="command"):
    """Run `python -m leakmeter` in this process, and record its exit code and terminal output."""
    arguments, stdout, stderr = shlex.split(command_line), io.StringIO(), io.StringIO()
    exit_code = 0
    with (
        mock.patch.object(sys, "argv", ["leakmeter", *arguments]),
        mock.patch.object(sys, "path", list(sys.path)),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            runpy.run_module("leakmeter", run_name="__main__")
        except SystemExit as error:
            exit_code = error.code or 0
    write_json(name, {"exit_code": exit_code})
    suffix = "json" if "--json" in arguments and stdout.getvalue() else "log"
    (OUTPUT_DIRECTORY / f"{name}.stdout.{suffix}").write_text(stdout.getvalue())
    (OUTPUT_DIRECTORY / f"{name}.stderr.log").write_text(stderr.getvalue())


def record_report(report):
    """Record the summary of `report`, and whether its directory loads to an equal report."""
    (OUTPUT_DIRECTORY / "summary.log").write_text(str(report))
    is_equal = leakmeter.Report.load(REPORT_DIRECTORY).to_dict() == report.to_dict()
    write_json("reloaded", {"is_equal": is_equal})
    return report


def record_audit(*arguments, **options):
    return record_report(leakmeter.audit(*arguments, **OPTIONS | {"attacks": ["all"]} | options))


def record_extraction(model, X, budget, **options):
    report = leakmeter.extract(model, X, budget, check_queries=200, **OPTIONS | options)
    record_report(report)
    surrogate = leakmeter.Surrogate.load(REPORT_DIRECTORY / "copy.npz")
    write_json("predictions", np.asarray(surrogate.predict(X)).tolist())


def get_people_arguments():
    directory = inputs.build_people()
    return (
        f"{directory}/model.joblib --trust-pickle --label risk "
        f"--members {directory}/train.csv --non-members {directory}/test.csv"
    )


def get_forest_inputs():
    members, non_members, _ = inputs.make_splits()
    return inputs.fit_cached("forest", inputs.make_forest(), *members), members, non_members


def train_network(X, y, seed, step_count=60):
    import torch

    torch.manual_seed(seed)
    X, y = torch.as_tensor(X, dtype=torch.float32), torch.as_tensor(y)
    network = torch.nn.Sequential(
        torch.nn.Linear(X.shape[1], 32), torch.nn.ReLU(), torch.nn.Linear(32, int(y.max()) + 1)
    )
    optimizer = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(step_count):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(X), y).backward()
        optimizer.step()
    return network.eval()


@register_case
def run_classifier_pipeline():
    invoke_command(
        f"audit {get_people_arguments()} --group-by city --unit household --references 4 "
        f"--candidates {inputs.build_people()}/candidates.csv --attacks all --show-records "
        f"--fail-above auc=0.6 --fail-above tpr@0.01=0.05 {FLAGS}"
    )


@register_case
def run_classifier_logistic():
    members, non_members, others = inputs.make_splits(class_count=3)
    model = inputs.fit_cached("softmax", LogisticRegression(), *members)
    reference = inputs.fit_cached("softmax-reference", LogisticRegression(), *others)
    report = record_audit(model, members, non_members, reference=reference, references=4)
    write_json("gate", {"exit_code": report.check("tpr@0.01=0.5", auc=0.8).exit_code})


@register_case
def run_classifier_regressor():
    splits = [(X, X[:, 0] + X[:, 1] ** 2 + y) for X, y in inputs.make_splits()]
    model = inputs.fit_cached("regressor", RandomForestRegressor(8, random_state=0), *splits[0])
    record_audit(model, *splits[:2], references=4)


@register_case
def run_classifier_function():
    model, members, non_members = get_forest_inputs()
    record_audit(lambda X: model.predict_proba(X), members, non_members)


@register_case
def run_classifier_labels():
    model, members, non_members = get_forest_inputs()
    record_audit(lambda X: model.predict(X), members, non_members)


@register_case
def run_classifier_predictions():
    model, *splits = get_forest_inputs()
    tables = [
        pd.DataFrame(X)
        .add_prefix("x")
        .assign(member=is_member, label=y, probability=model.predict_proba(X)[:, 1])
        for is_member, (X, y) in zip((1, 0), splits, strict=True)
    ]
    pd.concat(tables).to_csv("predictions.csv", index=False)
    invoke_command(f"audit predictions.csv --json {FLAGS}")


@register_case
def run_classifier_featureless():
    model, *splits = get_forest_inputs()
    record_audit(None, *((model.predict_proba(X), y) for X, y in splits))


@register_case
def run_classifier_shifted():
    model, members, (X, y) = get_forest_inputs()
    record_audit(model, members, (X + 1, y), references=2, attacks=None)


@register_case
def run_classifier_members_only():
    model, members, _ = get_forest_inputs()
    record_audit(model, members, references=4, attacks=None)


@register_case
def run_classifier_onnx():
    directory = inputs.build_onnx()
    invoke_command(
        f"audit {directory}/model.onnx --members {directory}/train.npz "
        f"--non-members {directory}/test.npz {FLAGS}"
    )


@register_case
def run_classifier_endpoint():
    model, members, non_members = get_forest_inputs()

    def respond(body):
        return {"predictions": model.predict_proba(body["inputs"]).tolist()}

    with serve_json(respond) as url:
        record_audit(f"{url}/invocations", members, non_members, rate=REQUESTS_PER_SECOND)


@register_case
def run_classifier_torch():
    members, non_members, _ = inputs.make_splits()
    network = train_network(*members, seed=100)
    record_audit(network, members, non_members, train=train_network, references=4)


@register_case
def run_language_all_attacks():
    import snapshot_models as models

    masked_model, base_model = models.build_masked_model(), models.build_base_model()
    record_audit(
        models.build_tuned_model(), models.make_sentences(20, 1), models.make_sentences(20, 2),
        reference=base_model, neighbors=2, references=2,
        helpers={"mask": masked_model, "embed": masked_model, "paraphrase": base_model},
    )  # fmt: skip


@register_case
def run_language_command():
    import snapshot_models as models

    for name, text_count, seed in (("train", 120, 1), ("held-out", 120, 2), ("candidates", 12, 3)):
        rows = [
            {"text": text, "site": "ab"[index % 2], "author": f"{name}-{index}"}
            for index, text in enumerate(models.make_sentences(text_count, seed))
        ]
        inputs.write_json_lines(f"{name}.jsonl", rows)
    invoke_command(
        f"audit {models.build_tuned_model()} --reference {models.build_base_model()} "
        "--members train.jsonl --non-members held-out.jsonl --candidates candidates.jsonl "
        f"--group-by site --unit author --show-records --fail-above auc=0.6 {FLAGS}"
    )


@register_case
def run_language_train():
    import snapshot_models as models

    record_audit(
        models.load_language_model(models.build_overfitted_model()),
        models.make_sentences(40, 1), models.make_sentences(20, 2),
        train=models.tune_base_model, references=4, attacks=["loss", "lira"],
    )  # fmt: skip


@register_case
def run_language_chat():
    import snapshot_models as models

    record_audit(
        models.build_tuned_model(), models.make_chats(30, 5), models.make_chats(30, 6),
        reference=models.build_base_model(), attacks=None,
    )  # fmt: skip


@register_case
def run_language_preferences():
    import snapshot_models as models

    record_audit(
        models.build_tuned_model(), models.make_preferences(30, 4), models.make_preferences(30, 6),
        reference=models.build_base_model(), attacks=None,
    )  # fmt: skip


@register_case
def run_language_adapter():
    import snapshot_models as models

    members, non_members = models.make_sentences(30, 1), models.make_sentences(30, 2)
    record_audit(models.build_adapter(), members, non_members, window=16, attacks=None)


@register_case
def run_language_endpoint():
    import snapshot_models as models

    with serve_json(models.make_completion_responder(models.build_tuned_model())) as url:
        record_audit(
            f"{url}/v1", models.make_sentences(24, 1), models.make_sentences(24, 2),
            reference=models.build_base_model(), rate=REQUESTS_PER_SECOND, attacks=None,
        )  # fmt: skip


@register_case
def run_rag_function():
    members, non_members = inputs.make_documents(30, 1), inputs.make_documents(30, 2)
    system = leakmeter.Rag(inputs.RagSystem(members))
    record_audit(system, members, non_members, helpers={"questions": inputs.write_questions})


@register_case
def run_rag_http():
    members = inputs.make_documents(20, 1)
    inputs.write_json_lines("stored.jsonl", members)
    inputs.write_json_lines("held-out.jsonl", inputs.make_documents(20, 2))
    system = inputs.RagSystem(members)

    def respond(body):
        return {"data": {"answer": system(body["query"])["answer"]}}

    with serve_json(respond) as url:
        invoke_command(
            f"audit {url}/ask --members stored.jsonl --non-members held-out.jsonl "
            """--request '{"query": "$question"}' --reply data.answer --attacks all """
            f"--rate {REQUESTS_PER_SECOND} --fail-above auc=0.6 {FLAGS}"
        )


@register_case
def run_multimodal_dual_encoder():
    import snapshot_models as models

    directory = models.build_vision_models("clip")
    invoke_command(
        f"audit {directory}/tuned --reference {directory}/base --members {directory}/train "
        f"--non-members {directory}/held-out --attacks all --show-records {FLAGS}"
    )


@register_case
def run_multimodal_vision_language():
    import snapshot_models as models

    directory = models.build_vision_models("llava")
    helpers = {
        "match": models.build_vision_models("clip") / "tuned",
        "paraphrase": models.build_base_model(),
    }
    record_audit(
        directory / "tuned", models.make_image_pairs(24, 1)[:14], models.make_image_pairs(14, 2),
        reference=directory / "base", prompt="Describe this image.", helpers=helpers,
    )  # fmt: skip


@register_case
def run_multimodal_endpoint():
    import snapshot_models as models

    members, non_members = models.make_image_pairs(12, 1), models.make_image_pairs(12, 2)

    def respond(body):
        rng = np.random.default_rng(zlib.crc32(json.dumps(body, sort_keys=True).encode()))
        return {"choices": [{"message": {"content": members[rng.integers(len(members))][1]}}]}

    with serve_json(respond) as url:
        record_audit(f"{url}/v1", members, non_members, rate=REQUESTS_PER_SECOND)


@register_case
def run_memorization_canaries():
    inputs.write_json_lines("train.jsonl", inputs.make_documents(20, 1))
    invoke_command("canaries train.jsonl --count 2 --seed 0 --out output/text")
    prompts, completions = inputs.make_documents(20, 2), inputs.make_documents(20, 3)
    pd.DataFrame({"prompt": prompts, "completion": completions}).to_csv("train.csv", index=False)
    leakmeter.canaries("train.csv", out="output/completion", repeats=[1, 3], count=2, seed=0)


@register_case
def run_memorization_command():
    import snapshot_models as models

    directory = models.build_memorizing_model()
    invoke_command(
        f"memorization {directory}/model --reference {models.build_base_model()} "
        f"--members {directory}/planted/original.jsonl --non-members {directory}/held-out.jsonl "
        f"--show-records --fail-above extracted=0.01 --fail-above exposure=4 {FLAGS}"
    )


@register_case
def run_memorization_chat():
    import snapshot_models as models

    members, non_members = models.make_chats(30, 5), models.make_chats(30, 6)
    report = leakmeter.memorization(models.build_tuned_model(), members, non_members, **OPTIONS)
    record_report(report)


def get_extraction_inputs(name, estimator, class_count):
    X, y = inputs.make_splits(class_count=class_count, feature_count=4)[0]
    return inputs.fit_cached(f"extraction-{name}", estimator, X, y), X


@register_case
def run_extraction_softmax():
    model, X = get_extraction_inputs("softmax", LogisticRegression(), 3)
    record_extraction(model, X, 60, price=0.01, fail_above=["agreement=0.99"])


@register_case
def run_extraction_rounded_endpoint():
    model, X = get_extraction_inputs("softmax", LogisticRegression(), 3)

    def respond(body):
        return {"scores": model.predict_proba(body["instances"]).round(2).tolist()}

    with serve_json(respond) as url:
        record_extraction(
            f"{url}/score", X, 150, request={"instances": "$rows"}, reply="scores",
            rate=REQUESTS_PER_SECOND,
        )  # fmt: skip


@register_case
def run_extraction_one_vs_rest():
    estimator = OneVsRestClassifier(LogisticRegression())
    record_extraction(*get_extraction_inputs("one-vs-rest", estimator, 3), 100)


def get_tree_inputs():
    estimator = DecisionTreeClassifier(max_leaf_nodes=8, random_state=0)
    return get_extraction_inputs("tree", estimator, 3)


@register_case
def run_extraction_tree():
    record_extraction(*get_tree_inputs(), 600)


@register_case
def run_extraction_path_finding():
    record_extraction(*get_tree_inputs(), 600, attacks=["path-finding"])


@register_case
def run_extraction_partial_tree():
    model, X = get_tree_inputs()
    record_extraction(leakmeter.PartialTree(model), X, 600)


@register_case
def run_extraction_labels():
    model, X = get_extraction_inputs("logistic", LogisticRegression(), 2)
    record_extraction(model, X, 150, answers="labels")


@register_case
def run_extraction_lowd_meek():
    model, X = get_extraction_inputs("logistic", LogisticRegression(), 2)
    record_extraction(model, X, 300, answers="labels", attacks=["lowd-meek"])


@register_case
def run_extraction_retraining():
    attacks = ["adaptive-retraining", "line-search-retraining", "uniform-retraining"]
    model, X = get_extraction_inputs("softmax", LogisticRegression(), 3)
    record_extraction(model, X, 150, answers="labels", attacks=attacks)


@register_case
def run_extraction_mlp():
    estimator = MLPClassifier(3, activation="tanh", solver="lbfgs", alpha=1, random_state=0)
    record_extraction(*get_extraction_inputs("mlp", estimator, 3), 250)


@register_case
def run_extraction_kernel():
    X, y = inputs.make_splits(feature_count=4)[0]
    model = inputs.fit_cached("extraction-kernel", SVC(gamma=0.2), X[:6], np.arange(6) % 2)
    record_extraction(model, X, 250, members=(X[:20], y[:20]), attacks=["kernel"])


@register_case
def run_extraction_pipeline():
    directory = inputs.build_people()
    invoke_command(
        f"extract {directory}/model.joblib --trust-pickle --data {directory}/test.csv "
        f"--budget 200 --check-queries 200 --fail-above agreement=0.99 {FLAGS}"
    )


@register_case
def run_inversion_softmax():
    X, y = inputs.make_images()
    inputs.fit_cached("image-softmax", LogisticRegression(), X, y)
    np.savez("images.npz", X=X, y=y)
    invoke_command(
        "invert inputs/estimator-image-softmax/model.joblib --trust-pickle --data images.npz "
        f"--shape 6x6 --budget 600 --show-records --fail-above matched=0.5 {FLAGS}"
    )


@register_case
def run_inversion_mlp():
    X, y = inputs.make_images()
    model = inputs.fit_cached("image-mlp", MLPClassifier(8, solver="lbfgs", random_state=0), X, y)
    record_report(leakmeter.invert(model, (X, y), 600, **OPTIONS))


@register_case
def run_inversion_labels():
    X, y = inputs.make_images()
    model = inputs.fit_cached("image-softmax", LogisticRegression(), X, y)
    record_report(leakmeter.invert(model.predict, (X, y), 300, shape="6x6", **OPTIONS))


@register_case
def run_defend_forest():
    model, members, non_members = get_forest_inputs()
    report = leakmeter.defend(
        model, members, non_members, max_accuracy_loss=0.05, references=4, **OPTIONS
    )
    record_report(report)
    if report.recommended is not None:
        write_json("predictions", report.recommended.predict(non_members[0]).tolist())


@register_case
def run_defend_logistic():
    """Recommends nothing: a recommended noisy model is redrawn without a seed, so it varies."""
    members, non_members, _ = inputs.make_splits(row_count=100, class_count=3, feature_count=60)
    inputs.fit_cached("wide-softmax", LogisticRegression(C=100), *members)
    for name, (X, y) in {"train": members, "test": non_members}.items():
        np.savez(f"{name}.npz", X=X, y=y)
    invoke_command(
        "defend inputs/estimator-wide-softmax/model.joblib --trust-pickle --members train.npz "
        f"--non-members test.npz --references 4 --max-accuracy-loss 0.05 --budget 70 "
        f"--fail-above auc=0.6 {FLAGS}"
    )


@register_case
def run_defend_language():
    import snapshot_models as models

    report = leakmeter.defend(
        models.build_overfitted_model(), models.make_sentences(40, 1), models.make_sentences(40, 2),
        reference=models.build_base_model(), train=models.tune_base_model,
        settings={"epochs": [2, 1]}, **OPTIONS,
    )  # fmt: skip
    record_report(report)


@register_case
def run_cli_compare():
    model, members, non_members = get_forest_inputs()
    linear_model = inputs.fit_cached("logistic", LogisticRegression(), *members)
    for name, estimator in {"linear": linear_model, "forest": model}.items():
        options = OPTIONS | {"out": name, "references": 2, "attacks": ["loss", "lira"]}
        leakmeter.audit(estimator, members, non_members, **options)
    invoke_command("compare linear forest --fail-if-worse", "worse")
    invoke_command("compare linear forest --json", "worse-json")
    invoke_command("compare forest linear --fail-if-worse --json", "better")
    write_json("api", {"exit_code": leakmeter.compare("linear", "forest").exit_code})


@register_case
def run_cli_attacks():
    invoke_command("attacks", "table")
    invoke_command("attacks --json", "catalogue")


@register_case
def run_cli_config():
    Path("audit.toml").write_text('fail-above = ["auc=0.99"]\nreferences = 2\njobs = 2\n')
    invoke_command(f"audit {get_people_arguments()} --config audit.toml --out {REPORT_DIRECTORY}")


@register_case
def run_cli_errors():
    arguments = get_people_arguments()
    invoke_command(f"audit {arguments.replace('--trust-pickle', '')} {FLAGS}", "untrusted-pickle")
    invoke_command(f"audit {arguments} --attacks unknown {FLAGS}", "unknown-attack")
    invoke_command(f"audit {arguments} --references 3 {FLAGS}", "odd-references")
    invoke_command(f"audit {arguments} --fail-above auc {FLAGS}", "malformed-limit")
    invoke_command("compare missing missing", "missing-report")
