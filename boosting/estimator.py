"""The booster as a scikit-learn classifier."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from boosting.binning.column_reader import read_array_columns
from boosting.binning.matrix import MAX_BINS
from boosting.calibration import fit_calibration
from boosting.factory import BoosterFactory
from boosting.features import FeatureTable, check_column_order, get_column_labels, validate_features
from boosting.fitting import BoosterState, fit_forest
from boosting.ranks import RankEncoder, RankMap, restore_value_thresholds
from boosting.resuming import FitSignature, check_same_fit, compute_fit_signature
from boosting.samplers import Sampler
from boosting.storage import is_sampler_placeholder, restore_classifier, save_classifier, serialize_parameters
from boosting.targets import Targets, encode_targets
from boosting.trees.forest import Forest
from boosting.trees.xgboost_export import convert_to_xgboost
from boosting.validation import check_integer, check_number

if TYPE_CHECKING:
    import xgboost

Array = NDArray[Any]

MAX_VALUES_PER_READ = 2**24
PREDICTION_BATCH_SIZE = 2**14


def _resolve_device(name: str) -> torch.device:
    """Return the device that `name` denotes, after checking that it exists and supports float64."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, dtype=torch.float64, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"cannot use the device {name!r}: {error}") from error


class PartBudgetClassifier(ClassifierMixin, BaseEstimator):
    """One-vs-rest AdaBoost over shallow trees, which together use at most `budget` distinct features.

    X is an (N, P) array, memory map, tensor or data frame. It is read as float32, except for columns whose values
    would collide in that type. y holds (N,) or (N, 1) classes, or (N, C) indicators.

    Args:
        budget: Maximum number of distinct features. With None, every round may use every feature, and `sampler` is not
            called.
        n_rounds: Number of rounds, each of which adds one tree per category.
        max_depth: Depth of each tree, from 1 to 8.
        n_bins: Maximum number of bins of a feature, from 2 to 256. The edges are quantiles and sharp class boundaries.
        sampler: `max_exploit`, `tieu_viola`, `uniform`, `epsilon_greedy`, a function as described in
            `boosting.samplers`, or the import path of such a function.
        engine: `native` splits by weighted misclassification, and `xgboost` with XGBoost's `hist` method.
        device: The training device. `auto` selects a CUDA device if one is available.
        ignore_label: The value in y, possibly NaN, that marks an unknown label.
        n_global: Number of leading columns that are global features. They are boosted first, outside the budget.
        global_rounds: Number of rounds on the global features, in addition to `n_rounds`. The default is `n_rounds`.
        fusion: With `bootstrap`, the other columns start from the sample weights that the global rounds leave. With
            `late`, they start from the initial weights.
        fusion_power: Exponent that bootstrap fusion applies to those weights, from 0 to 1.
        calibration_share: Fraction of the samples that the auxiliary calibration fit holds out, from 0 to 0.5. The
            model itself trains on all samples. With 0 there is no such fit, and the probabilities are overconfident
            until `calibrate` is called.
        max_memory_gb: Memory limit of the binned features, above which they are stored in a temporary file, and
            separately of their sorted index, above which it is rebuilt chunk by chunk. It does not apply to bins that
            fit on the GPU.
        warm_start: Resume the previous fit, on the same data, up to `n_rounds`. The result equals an uninterrupted fit.
        verbose: Show a progress bar.
        random_state: Seeds the sampler and the calibration holdout.

    Attributes:
        classes_: The classes, or the column indices of a multi-label y. With exactly two labels it holds each one's
            values, [[0, 1], [0, 1]], because scikit-learn's scorers would take [0, 1] for a binary task.
        forest_: The trees. On a column whose values collide in float32, the thresholds are ranks.
    """

    forest_: Forest
    _seed: int
    _booster_states: list[BoosterState]
    _fit_signature: FitSignature
    # The defaults describe files and pickles from before these attributes existed.
    _has_adaptive_bins = False  # Whether binning uses ranks and class boundaries. A resumed fit must keep its bins.
    _rank_maps: Mapping[int, RankMap] = MappingProxyType({})
    _column_labels: list[str] | None = None  # Only if they are not the strings of `feature_names_in_`.

    def __init__(
        self,
        budget: int | None = 500,
        n_rounds: int = 2000,
        max_depth: int = 2,
        n_bins: int = 32,
        sampler: str | Sampler = "max_exploit",
        engine: Literal["native", "xgboost"] = "native",
        device: str = "auto",
        ignore_label: Any = None,
        n_global: int = 0,
        global_rounds: int | None = None,
        fusion: Literal["bootstrap", "late"] = "bootstrap",
        fusion_power: float = 0.5,
        calibration_share: float = 0.25,
        max_memory_gb: float = 2.0,
        warm_start: bool = False,
        verbose: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.budget = budget
        self.n_rounds = n_rounds
        self.max_depth = max_depth
        self.n_bins = n_bins
        self.sampler = sampler
        self.engine = engine
        self.device = device
        self.ignore_label = ignore_label
        self.n_global = n_global
        self.global_rounds = global_rounds
        self.fusion = fusion
        self.fusion_power = fusion_power
        self.calibration_share = calibration_share
        self.max_memory_gb = max_memory_gb
        self.warm_start = warm_start
        self.verbose = verbose
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "forest_")

    def _check_parameters(self, num_columns: int) -> None:
        """Validate the parameters that `BoosterFactory` does not have, or has under another name."""
        check_integer("n_rounds", self.n_rounds, 1)
        check_integer("n_bins", self.n_bins, 2, MAX_BINS)
        check_integer("n_global", self.n_global, 0, num_columns - 1)
        if self.global_rounds is not None:
            check_integer("global_rounds", self.global_rounds, 1)
        check_number("calibration_share", self.calibration_share, 0, 0.5)
        check_number("max_memory_gb", self.max_memory_gb, 0)
        if is_sampler_placeholder(self.sampler):
            raise ValueError(
                f"sampler is {self.sampler!r}, a placeholder for a custom sampler, which a saved file does not "
                "restore. Pass the original sampler to set_params(sampler=...) before fitting."
            )

    def _validate_features(self, X: Any, reset: bool = False) -> FeatureTable:
        """Check that X has the fitted columns, or with `reset` record its columns."""
        table = validate_features(self, X, reset)
        if reset:
            self._column_labels = None if hasattr(self, "feature_names_in_") else get_column_labels(X)
        check_column_order(X, self._column_labels)
        return table

    def _describe_column(self, column_index: int) -> str:
        names = getattr(self, "feature_names_in_", None)
        return f"column {column_index}" if names is None else f"column {names[column_index]!r}"

    def _restore_fitted_task(self, targets: Targets) -> Targets:
        """Return `targets` with the model's classes if both are multi-label, which a stored single label can be."""
        has_same_labels = targets.task != "multiclass" and len(targets.signed_labels) == len(self.classes_)
        if self._task == "multilabel" and has_same_labels:
            return targets._replace(task=self._task, classes=self.classes_)
        return targets

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train the classifier. If the fit fails or is interrupted, the previous model remains intact.

        Args:
            X: (N, P) features.
            y: (N,) or (N, 1) classes, or (N, C) indicators.
            sample_weight: (N,) weights, or (N, C) weights per category. An integer weight acts as a repeat count.
        """
        previous_attributes = dict(vars(self))
        try:
            self._fit(X, y, sample_weight, resume=self.warm_start and hasattr(self, "forest_"))
        except BaseException:
            self.__dict__ = previous_attributes
            raise
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any, resume: bool) -> None:
        table = self._validate_features(X, reset=not resume)
        num_samples, num_columns = table.array.shape
        self._check_parameters(num_columns)
        factory = BoosterFactory(
            budget=self.budget,
            max_depth=self.max_depth,
            num_bins=self.n_bins,
            sampler=self.sampler,
            engine=self.engine,
            fusion=self.fusion,
            fusion_power=self.fusion_power,
        )
        targets = encode_targets(y, sample_weight, num_samples, self.ignore_label)
        if resume:
            targets = self._restore_fitted_task(targets)
        else:
            self._seed = int(check_random_state(self.random_state).randint(2**31))
            self._has_adaptive_bins = True
        global_rounds = (self.global_rounds or self.n_rounds) if self.n_global > 0 else 0
        total_rounds = global_rounds + self.n_rounds

        rank_encoder = RankEncoder(table)
        grower = factory.create_grower(
            rank_encoder.read_columns if self._has_adaptive_bins else table.read_columns,
            (num_samples, num_columns),
            _resolve_device(self.device),
            quantile_weights=(targets.initial_weights * (targets.signed_labels != 0)).max(axis=0),
            max_bytes=self.max_memory_gb * 1e9,
            signed_labels=targets.signed_labels if self._has_adaptive_bins else None,
        )
        features_checksum = grower.matrix.compute_checksum() + rank_encoder.compute_checksum()
        signature = compute_fit_signature(serialize_parameters(self), global_rounds, features_checksum, targets)
        if resume:
            check_same_fit(signature, self._fit_signature)
            completed_rounds = len(self.forest_.alpha) - global_rounds
            if self.n_rounds < completed_rounds:
                raise ValueError(
                    f"cannot resume: n_rounds is {self.n_rounds}, fewer than the model's {completed_rounds} rounds. "
                    "Set warm_start=False to fit from scratch."
                )

        config = factory.create_config(self.n_global, global_rounds, self._seed)
        initial_states = self._booster_states if resume else []
        result = fit_forest(grower, targets, config, total_rounds, self.calibration_share, initial_states, self.verbose)
        self.forest_ = result.forest
        self.classes_ = targets.classes
        self._calibration = result.calibration
        self._booster_states = result.booster_states
        self._task = targets.task
        self._negative_label = targets.negative_label
        self._rank_maps = rank_encoder.create_rank_maps(result.forest)
        self._fit_signature = signature

    @property
    def selected_features_(self) -> Array:
        """(S,) indices of the columns that the trees use, including global ones, sorted ascending."""
        return self.forest_.get_used_features().numpy()

    def _iterate_selected_columns(self, X: Any) -> Iterator[Tensor]:
        """Yield the (S, batch size) values of the selected features for consecutive batches of samples."""
        check_is_fitted(self)
        table = self._validate_features(X)
        num_samples, num_columns = table.array.shape
        ranks_by_column = {
            column_index: rank_map.convert_to_ranks(
                table.read_exact_column(column_index), self._describe_column(column_index)
            )
            for column_index, rank_map in self._rank_maps.items()
        }
        selected_features = self.selected_features_
        rows_per_read = min(PREDICTION_BATCH_SIZE, max(1, MAX_VALUES_PER_READ // num_columns))
        chunks = []
        for start in range(0, num_samples, rows_per_read):
            stop = start + rows_per_read
            columns = read_array_columns(table.array[start:stop], 0, num_columns, row_offset=start)
            for column_index, ranks in ranks_by_column.items():
                columns[column_index] = ranks[start:stop]
            chunks.append(columns[selected_features])
            if len(chunks) * rows_per_read >= PREDICTION_BATCH_SIZE or stop >= num_samples:
                yield torch.from_numpy(np.concatenate(chunks, axis=1))
                chunks = []

    def _compute_margins(self, X: Any) -> Tensor:
        """Return the (C, N) margins of X."""
        return torch.cat(
            [self.forest_.compute_margins(columns) for columns in self._iterate_selected_columns(X)], dim=1
        )

    def _convert_to_output_layout(self, values: Tensor) -> Array:
        """Convert (C, ..., N) `values` to a new (N, C, ...) array, or to (N, ...) for a binary task."""
        if self._task == "binary":
            values = values[0]
        return values.movedim(-1, 0).contiguous().numpy().copy()

    def _convert_margins_to_labels(self, margins: Array) -> Array:
        if self._task == "multilabel":
            return np.where(margins > 0, 1, self._negative_label)
        class_indices = margins.argmax(axis=1) if self._task == "multiclass" else (margins > 0).astype(int)
        labels: Array = self.classes_[class_indices]
        return labels

    def decision_function(self, X: Any) -> Array:
        """Return (N, C) margins, or for a binary task the (N,) margins of the second class."""
        return self._convert_to_output_layout(self._compute_margins(X))

    def predict(self, X: Any) -> Array:
        """Return (N,) classes, or (N, C) indicators for a multi-label task."""
        return self._convert_margins_to_labels(self.decision_function(X))

    def predict_proba(self, X: Any) -> Array:
        """Return (N, classes) calibrated probabilities. In a multi-label task, each label is independent."""
        margins = self._compute_margins(X)
        return self._calibration.compute_probabilities(margins.numpy(), self._task)

    def staged_decision_function(self, X: Any) -> Iterator[Array]:
        """Yield the result of `decision_function` after each round."""
        columns = torch.cat(list(self._iterate_selected_columns(X)), dim=1)
        margins = torch.zeros((), dtype=torch.float64)
        for weighted_votes in self.forest_.iterate_weighted_votes(columns):
            margins = margins + weighted_votes
            yield self._convert_to_output_layout(margins)

    def staged_predict(self, X: Any) -> Iterator[Array]:
        """Yield the result of `predict` after each round."""
        for margins in self.staged_decision_function(X):
            yield self._convert_margins_to_labels(margins)

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Refit the probabilities to held-out samples, which must include every class."""
        margins = self._compute_margins(X)
        targets = self._restore_fitted_task(encode_targets(y, sample_weight, margins.shape[1], self.ignore_label))
        if targets.task != self._task or not np.array_equal(targets.classes, self.classes_):
            raise ValueError(
                f"y must have the model's {self._task} classes {self.classes_}, got the {targets.task} classes "
                f"{targets.classes}"
            )
        self._calibration = fit_calibration(margins, targets)
        return self

    def contributions(self, X: Any) -> tuple[Array, Array]:
        """Return (N, C, S) contributions of the `selected_features_` and (C,) biases, which sum to the margins.

        For a binary task the contributions are (N, S) and the bias is a scalar.
        """
        batch_contributions = []
        for columns in self._iterate_selected_columns(X):
            contributions, biases = self.forest_.compute_contributions(columns)
            batch_contributions.append(contributions)
        output_biases = biases.numpy()[0] if self._task == "binary" else biases.numpy()
        return self._convert_to_output_layout(torch.cat(batch_contributions, dim=2)), output_biases

    @property
    def part_importances_(self) -> Array:
        """(C, S) importance of the `selected_features_` in each category, as defined in No Spare Parts."""
        return self.forest_.compute_importances().numpy()

    @property
    def feature_importances_(self) -> Array:
        """(P,) importances over all categories. They sum to 1, unless no tree has a split."""
        selected_importances = self.part_importances_.sum(axis=0)
        importances = np.zeros(self.n_features_in_)
        importances[self.selected_features_] = selected_importances / (selected_importances.sum() or 1)
        return importances

    def to_xgboost(self) -> xgboost.Booster:
        """Return an XGBoost model with the columns and feature names of X, which predicts the margins in float32.

        Raises:
            ValueError: If a split separates values that are equal in float32, the type in which XGBoost reads them.
        """
        check_is_fitted(self)
        for column_index, rank_map in self._rank_maps.items():
            collision = rank_map.find_collision(np.float32)
            if collision is not None:
                column_name = self._describe_column(column_index)
                raise ValueError(
                    f"cannot convert to XGBoost, which reads features as float32: in {column_name}, "
                    f"the model distinguishes {collision[0]} from {collision[1]}, which are equal in that type. "
                    "Subtract an offset, such as the column's minimum, or replace its values by ranks, and fit again."
                )
        forest = restore_value_thresholds(self.forest_, self._rank_maps)
        return convert_to_xgboost(forest, self.n_features_in_, list(getattr(self, "feature_names_in_", [])))

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, which suffices for predicting and resuming. It replaces only a saved model."""
        check_is_fitted(self)
        save_classifier(self, Path(path))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file written by `save`. No code is run or imported, so set a custom sampler again before resuming."""
        classifier = cls()
        restore_classifier(classifier, Path(path))
        return classifier
