"""Loading the target and the sample of an extraction or inversion, and querying scoring rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from leakmeter.core.attacks import Need
from leakmeter.core.command import build_model_config
from leakmeter.core.config import EndpointOptions, JsonApiOptions, list_option_names
from leakmeter.core.result import SourceFingerprint
from leakmeter.core.runner import AttackRunner, create_attack_runner
from leakmeter.data.dataset import DatasetSplit, Features, hash_rows, select_rows
from leakmeter.data.normalization import match_known_values, redact_column_names
from leakmeter.data.tables.domain import FeatureCodec, InputDomain
from leakmeter.data.tables.sample import flatten_images, load_sample
from leakmeter.errors import InputError, format_name_list, prefix_errors, wrap_errors
from leakmeter.model_extraction.config import QueryAuditConfig
from leakmeter.model_extraction.queries.oracle import QueryOracle, query_target_predictions
from leakmeter.model_extraction.queries.output_spec import OutputSpec
from leakmeter.model_extraction.queries.prober import Prober
from leakmeter.model_extraction.queries.target_properties import get_prober_capabilities
from leakmeter.model_extraction.result import QueriedModelSummary, QueryUsage, SampleSummary
from leakmeter.models.base import Target, hash_predictions, select_target_output
from leakmeter.models.classifier.cached_target import CachedTarget, wrap_with_prediction_cache
from leakmeter.models.classifier.estimator import (
    EstimatorTarget,
    LabelOnlyEstimatorTarget,
    get_library_name,
)
from leakmeter.models.classifier.gradients import GradientFunctions
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import load_model
from leakmeter.models.serving.endpoint import PredictionEndpoint
from leakmeter.models.sources import (
    import_object,
    is_import_name,
    is_language_model,
    is_url,
    resolve_model_path,
)
from leakmeter.report.report import build_provenance
from leakmeter.runtime.context import RunContext
from leakmeter.runtime.executors import limit_native_threads
from leakmeter.runtime.storage import FileWriteError, hash_file

MAX_REPEAT_QUERIES = 24

MAX_SAMPLE_CELLS = 20_000_000
UNCACHED_MODEL_LIBRARIES = ("sklearn", "xgboost", "lightgbm", "torch", "leakmeter")
"""Models from these libraries run locally, so their outputs are not cached on disk."""


@dataclass(frozen=True)
class ScoringBatch:
    """Rows that no attack sees, as `features` and as `points`, with the target's `outputs`."""

    features: Features
    points: np.ndarray
    outputs: np.ndarray


@dataclass
class QueryAuditInputs:
    """The loaded target and sample.

    Attributes:
        model: The library's own object, or None for an endpoint.
        features: The sample's distinct rows in random order, in the target's input format.
        sample_indices: The index in `sample` of each row of `features`.
        points: `features` as points of `domain`, with missing values imputed.
        model_source: The fingerprint of the model's file. Without a file, `query_scoring_rows`
            sets it to a hash of the outputs.
        check_query_count: The number of queried rows that do not count toward the budget.
        output_spec: The format of the target's outputs. `query_scoring_rows` sets it.
    """

    model: Any
    target: Target
    sample: DatasetSplit
    features: Features
    sample_indices: np.ndarray
    points: np.ndarray
    domain: InputDomain
    config: QueryAuditConfig
    runner: AttackRunner[Any]
    model_source: SourceFingerprint | None
    check_query_count: int = 0
    output_spec: OutputSpec = field(init=False)
    scoring_batches: list[ScoringBatch] = field(default_factory=list)

    @property
    def labels(self) -> np.ndarray:
        """The label of each row of `features`; missing values if the sample has none."""
        return self.sample.labels[self.sample_indices]

    @property
    def max_repeat_queries(self) -> int:
        """The number of check queries that are reserved for the `stable-outputs` check."""
        return min(MAX_REPEAT_QUERIES, self.config.check_queries // 4)

    @property
    def remaining_scoring_queries(self) -> int:
        """The number of check queries that remain for scoring rows."""
        return self.config.check_queries - self.check_query_count - self.max_repeat_queries

    def get_class_indices(self) -> np.ndarray:
        """Return the index in `output_spec.classes` of each sample row's label, or -1."""
        labels = pd.Series(self.labels)
        if labels.isna().all() or not self.output_spec.classes:
            return np.full(len(labels), -1)
        matched_labels = match_known_values(labels, self.output_spec.classes)[0].astype(object)
        return pd.Index(self.output_spec.classes, dtype=object).get_indexer(matched_labels)

    def get_constant_columns(self) -> list[str]:
        """Return the names of the columns that have one value in the whole sample."""
        domain = self.domain
        if domain.coding.container == "text":
            return []
        indices = np.flatnonzero(domain.high == domain.low).tolist()
        return redact_column_names(map(domain.coding.get_column_name, indices), self.sample.table)

    def query_scoring_rows(
        self, sample_row_count: int, *generated_points: np.ndarray
    ) -> list[np.ndarray]:
        """Query the rows that score the result, and infer `output_spec` from their outputs.

        Attacks see `output_spec`, but none of these outputs.

        Args:
            sample_row_count: How many of the first rows of `features` form the first batch.
            generated_points: The points of each further batch.

        Returns:
            The output matrix of each batch.
        """
        point_batches = [self.points[:sample_row_count], *generated_points]
        feature_batches = [
            select_rows(self.features, slice(sample_row_count)),
            *map(self.domain.coding.decode_points, generated_points),
        ]
        results = [query_target_predictions(self.target, batch) for batch in feature_batches]
        *batch_ends, row_count = np.cumsum([len(batch) for batch in point_batches]).tolist()
        self.check_query_count += row_count
        with prefix_errors("The model's answers"):
            predictions = replace(
                results[0],
                values=np.concatenate([np.atleast_1d(result.values) for result in results]),
            )
            self.output_spec = OutputSpec.from_predictions(
                predictions, row_count, self.config.answers
            )
            self.output_spec.assign_class_names(
                predictions, pd.unique(self.sample.labels[~pd.isna(self.sample.labels)])
            )
            self.model_source = self.model_source or SourceFingerprint(
                name="its answers", sha256=hash_predictions(predictions)
            )
            matrix = self.output_spec.to_output_matrix(predictions, row_count)
        outputs = np.split(matrix, batch_ends)
        self.scoring_batches = list(
            map(ScoringBatch, feature_batches, point_batches, outputs, strict=True)
        )
        return outputs

    def build_prober(
        self,
        sample_points: np.ndarray,
        *,
        accepts_incomplete_rows: bool = False,
        gradients: GradientFunctions | None = None,
        image_shape: tuple[int, ...] | None = None,
    ) -> Prober:
        """Return the attacks' argument, and skip those whose needs it does not meet.

        `Prober` explains each argument.
        """
        excess_query_count = max(0, self.check_query_count - self.config.check_queries)
        prober = Prober(
            QueryOracle(
                self.target,
                self.domain,
                self.output_spec,
                query_budget=self.config.query_budget - excess_query_count,
            ),
            self.domain,
            self.output_spec,
            sample_points,
            self.config.seed,
            accepts_incomplete_rows=accepts_incomplete_rows,
            gradients=gradients,
            image_shape=image_shape,
        )
        # The scheduler tests the remaining needs, since that costs queries.
        self.runner.skip_unmet_requirements(
            dict.fromkeys(Need, True) | get_prober_capabilities(prober)
        )
        return prober

    def build_common_result_fields(
        self, oracle: QueryOracle, members: DatasetSplit | None = None
    ) -> dict[str, Any]:
        """Return the fields of `ProbingResult` that describe the inputs and `oracle`'s queries."""
        assert self.model_source is not None
        sources = {
            role: SourceFingerprint(name=split.name, sha256=split.compute_digest())
            for role, split in (("data", self.sample), ("members", members))
            if split
        }
        return {
            "model": self._summarize_model(),
            "data": self._summarize_sample(),
            "spending": self._summarize_usage(oracle),
            "named": self.runner.has_user_selection,
            "provenance": build_provenance(
                {"model": self.model_source, **sources}, self.config.seed
            ),
        }

    def _summarize_model(self) -> QueriedModelSummary:
        spec = self.output_spec
        is_rounded = spec.rounding_step > 0 and not spec.is_label_only
        return QueriedModelSummary(
            description=self.target.description,
            gives=spec.output_kind,
            classes=len(spec.classes),
            decimals=round(-np.log10(spec.rounding_step)) if is_rounded else None,
        )

    def _summarize_sample(self) -> SampleSummary:
        is_text = self.domain.coding.container == "text"
        is_integer = self.domain.whole[self.domain.numeric_indices]
        notices = [
            *(
                self.target.notes
                if isinstance(self.target, PredictionEndpoint | CachedTarget)
                else ()
            ),
            *self.sample.warnings,
        ]
        if names := self.get_constant_columns():
            notices.append(
                f"The sample has one value only in {format_name_list(names, 3)}, so no query "
                "varies that."
            )
        return SampleSummary(
            rows=len(self.sample),
            fractions=np.sum(~is_integer),
            integers=0 if is_text else np.sum(is_integer),
            categories=len(self.domain.one_hot_blocks),
            words=self.domain.coding.feature_count if is_text else 0,
            columns_set_aside=self.sample.unused_columns,
            notices=notices,
        )

    def _summarize_usage(self, oracle: QueryOracle) -> QueryUsage:
        budget = self.config.query_budget
        # Failed requests beyond the budget were retries of the `stable-outputs` check.
        sent_row_count = oracle.query_count + oracle.wasted_query_count
        check_query_count = self.check_query_count + max(0, sent_row_count - budget)
        return QueryUsage(
            budget=budget,
            queries=budget - oracle.remaining_queries,
            check_queries=min(check_query_count, self.config.check_queries),
            price=self.config.price,
        )


@contextmanager
def open_query_audit_inputs(
    config: QueryAuditConfig, context: RunContext
) -> Iterator[QueryAuditInputs]:
    """Load the target and the sample, and infer the input domain.

    Cached outputs are deleted if the block succeeds. Otherwise the next run reuses them.

    Args:
        config: The options of `extract` or `invert`.
        context: Its output directory holds the cached outputs.

    Yields:
        The inputs, whose scoring rows are yet to be queried.

    Raises:
        InputError: If the model, the sample or an option cannot be used.
    """
    max_row_count = config.query_budget + config.check_queries
    # Here `budget` counts rows, so it must not also limit the requests.
    model_config = replace(build_model_config(config, context), budget=10**12, as_served=True)
    runner = create_attack_runner(config.report_kind, config.attacks, context.progress)
    if config.data is None:
        raise InputError("Add --data: a sample of rows that the model takes.", code="missing-data")
    model, target, path = _load_target(config, model_config, max_row_count, context)
    sample = load_sample(config.data, target.schema, config.label, "data", encoding=config.encoding)
    if get_library_name(model) not in UNCACHED_MODEL_LIBRARIES and path is None:
        target = wrap_with_prediction_cache(
            target, config.model if model is None else model, model_config, context
        )
    indices = _sample_distinct_rows(sample.features, config.seed)
    features = flatten_images(select_rows(sample.features, indices), target.schema)
    select_target_output(target, features, sample.labels[indices])
    with (
        prefix_errors("The data"),
        wrap_errors(
            "its columns cannot be used",
            "Give numbers or categories.",
            code="unencodable-columns",
            redact=True,
        ),
    ):
        codec = FeatureCodec.from_features(features, target.schema)
        points = codec.encode_features(features)
    domain = InputDomain.from_points(codec, points, is_image=sample.features.ndim > 2)
    if domain.linear_parameter_count < 2 or len(indices) < 2:
        raise InputError(
            "The rows of --data are all the same. Give a sample that shows each column's range.",
            code="constant-sample",
        )
    inputs = QueryAuditInputs(
        model=model,
        target=target,
        sample=sample,
        features=features,
        sample_indices=indices,
        points=np.where(np.isfinite(points), points, domain.center),
        domain=domain,
        config=config,
        runner=runner,
        model_source=SourceFingerprint(name=path.name, sha256=hash_file(path)) if path else None,
    )
    _detect_integer_columns(inputs)
    with limit_native_threads(config.jobs):
        yield inputs
    if isinstance(target, CachedTarget):
        target.clear_cache()


def _load_target(
    config: QueryAuditConfig, model_config: ModelConfig, max_row_count: int, context: RunContext
) -> tuple[Any, Target, Path | None]:
    """Return the library's model (None for an endpoint), its target, and its file if it has one."""
    source = import_object(config.model) if is_import_name(config.model) else config.model
    if is_url(source):
        endpoint = PredictionEndpoint(source, model_config)
        endpoint.budget.limit = max_row_count
        context.progress.log_message(
            f"The server will be asked about at most {max_row_count:,} rows: --budget, and "
            f"--check-queries {config.check_queries} that only score the result."
        )
        return None, endpoint, None
    config.reject_options(list_option_names(JsonApiOptions, EndpointOptions), "endpoints")
    path = resolve_model_path(source)
    if path is None and is_language_model(source):
        raise InputError(
            "This command takes classifiers and regressors. For a language model, see "
            "'leakmeter memorization'.",
            code="unsupported-language-model",
        )
    loaded = load_model(source, model_config)
    if (
        config.answers == "labels"
        and isinstance(loaded.target, EstimatorTarget)
        and loaded.target.has_separate_predict
    ):
        return loaded.model, LabelOnlyEstimatorTarget(loaded.model), path
    return loaded.model, loaded.target, path


def _sample_distinct_rows(features: Features, seed: int) -> np.ndarray:
    """Return the shuffled indices of distinct rows, up to about `MAX_SAMPLE_CELLS` cells."""
    indices = np.sort(np.unique(hash_rows(features), return_index=True)[1])
    # A text counts as 1,000 columns.
    column_count = int(np.prod(features.shape[1:])) if features.ndim > 1 else 1000
    max_row_count = max(400, MAX_SAMPLE_CELLS // column_count)
    return np.random.default_rng([seed, 0]).permutation(indices)[:max_row_count]


def _detect_integer_columns(inputs: QueryAuditInputs) -> None:
    """Restrict float columns that hold only integers to those, if the target rejects a fraction."""
    domain = inputs.domain
    integer_domain = domain.restrict_integer_columns(inputs.points)
    if (is_ambiguous := integer_domain.whole & ~domain.whole & (domain.high > domain.low)).any():
        point = np.where(is_ambiguous, domain.low + 0.5, inputs.points[0])
        inputs.check_query_count += 1
        try:
            query_target_predictions(
                inputs.target, domain.coding.decode_points(domain.project_points(point[None]))
            )
        except FileWriteError:
            raise
        except InputError:
            inputs.domain = integer_domain
