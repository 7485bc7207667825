"""The headline attack with 4 and 8 reference models, against the best of LiRA and RMIA with 64.

Every figure is the TPR at 1% FPR, averaged over three seeds. Each seed has two target models, or
up to four where 1% of the non-members is only a few records.
"""

import json
import warnings
from argparse import Namespace
from dataclasses import replace

import harness
import joblib
import numpy as np
import pandas as pd
from cases import CASES, Dataset, select_rows
from scipy.stats import gmean

import leakmeter
from leakmeter.core.attacks import load_attack_catalog
from leakmeter.data.dataset import TabularDataset
from leakmeter.membership.classifier.references import create_classifier_training_job
from leakmeter.membership.classifier.signals import Signals
from leakmeter.membership.signals import MembershipLabels
from leakmeter.models.classifier.task import infer_task
from leakmeter.models.classifier.trainers import CloneTrainer
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import load_model
from leakmeter.models.training import (
    ReferenceModelOutputs,
    create_train_masks,
    train_reference_models,
)
from leakmeter.runtime.cache import OutputCache
from leakmeter.runtime.context import CachedJobRunner, ProgressReporter
from leakmeter.runtime.executors import Executor
from leakmeter.stats.roc import RocCurve

BASELINE_ATTACKS = ["lira", "lira-offline", "rmia", "rmia-offline"]
REFERENCE_COUNTS = (4, 8)
FULL_DEFAULTS = {
    "member_fractions": [0.5, 0.8], "baseline_reference_count": 64, "max_target_count": 4,
    "worker_count": -1,
}  # fmt: skip
TINY_DEFAULTS = {
    "member_fractions": [0.5], "baseline_reference_count": 8, "max_target_count": 1,
    "worker_count": 1, "cases": ["credit-svm"], "seeds": [0],
}  # fmt: skip


def compute_baseline_tprs(
    model, dataset: Dataset, is_member, reference_count: int, cache: OutputCache, seed: int
) -> dict[str, float]:
    """Return the TPR of each baseline attack. Targets share reference models through `cache`."""
    features, labels = dataset
    target = load_model(model, ModelConfig()).target
    predictions = target.answer(features)
    task = infer_task(predictions, labels, is_member, target.schema.is_regression)
    train_masks = create_train_masks(reference_count, task.strata, None, seed)
    # A regressor's phi is cached unscaled, since `error_scale` depends on the target.
    job = create_classifier_training_job(
        CloneTrainer(model), TabularDataset(features, labels), replace(task, error_scale=1), seed, 1
    )
    job_runner = CachedJobRunner(Executor(1), cache, ProgressReporter(quiet=True))
    references = train_reference_models(job, train_masks, seed, job_runner)
    signals = Signals(
        task=task, predictions=predictions, target=target, features=features, units=None,
        known=MembershipLabels(is_member, ~is_member, is_member), member_fraction=None, seed=0,
    )  # fmt: skip
    scaled_outputs = [{"phi": outputs["phi"] / task.error_scale} for outputs in references.outputs]
    signals.references = ReferenceModelOutputs.from_model_outputs(
        train_masks, scaled_outputs, signals.phi_limit
    )
    attacks = load_attack_catalog("classifier")
    return {
        attack_id: RocCurve(attacks[attack_id].score(signals), is_member).compute_tpr_at_fpr(0.01)
        for attack_id in BASELINE_ATTACKS
    }


def run_case(name: str, seed: int, arguments: Namespace) -> list[dict]:
    warnings.simplefilter("ignore")
    dataset = CASES[name].sample_records(arguments.data_directory, seed)
    row_count, cache = len(dataset[1]), OutputCache(arguments.cache_directory, f"{name}-{seed}")
    rows = []
    for member_fraction in arguments.member_fractions:
        target_count = max(2, round(2000 / (row_count * (1 - member_fraction))))
        for target_index in range(min(target_count, arguments.max_target_count)):
            rng = np.random.default_rng([seed, target_index, round(member_fraction * 100)])
            is_member = rng.permutation(row_count) < member_fraction * row_count
            sets = [select_rows(dataset, np.flatnonzero(mask)) for mask in (is_member, ~is_member)]
            target_seed = seed * 100 + target_index
            model = CASES[name].create_model(target_seed).fit(*sets[0])
            row = {"case": name, "split": f"{member_fraction:.0%}"}
            row |= compute_baseline_tprs(
                model, dataset, is_member, arguments.baseline_reference_count, cache, seed + 1000
            )
            for count in REFERENCE_COUNTS:
                result = leakmeter.audit(
                    model, *sets, references=count, seed=target_seed, jobs=1, quiet=True
                ).result
                row[f"with {count}"] = result.headline.figures.get_tpr().value
            rows.append(row | {"references match": result.references.resemblance.alike})
    print(json.dumps(rows), flush=True)
    return rows


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    runs = joblib.Parallel(arguments.worker_count)(
        joblib.delayed(run_case)(name, seed, arguments)
        for name in arguments.cases
        for seed in arguments.seeds
    )
    table = pd.DataFrame([row for rows in runs for row in rows])
    table = table.groupby(["case", "split"], sort=False).mean()
    table["LiRA"] = table[["lira", "lira-offline"]].max(axis=1)
    table["RMIA"] = table[["rmia", "rmia-offline"]].max(axis=1)
    for count in REFERENCE_COUNTS:
        table[f"ratio {count}"] = table[f"with {count}"] / table[BASELINE_ATTACKS].max(axis=1)
    columns = ["LiRA", "RMIA", "with 4", "with 8", "ratio 4", "ratio 8", "references match"]
    print(table[columns].round(3).to_string())
    for count in REFERENCE_COUNTS:
        ratios = table[f"ratio {count}"]
        print(f"ratio {count}: geometric mean {gmean(ratios):.3f}, minimum {ratios.min():.3f}")


if __name__ == "__main__":
    main()
