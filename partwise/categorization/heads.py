"""Classifiers that map (B, G) global features and (B, S) part responses to (B, C) scores."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from boosting.trees.forest import Forest
from partwise.categorization.lazy_buffers import LazyBufferModule
from partwise.categorization.linear import Loss, fit_linear_classifier, select_penalty
from partwise.runtime.precision import get_widest_dtype

CHI2_SAMPLE_INTERVAL = 0.5
MAX_TREE_IMAGE_PAIRS = 2**21  # Bounds the memory of evaluating a forest.


class ScoreDecomposition(NamedTuple):
    """The float64 CPU terms that sum to one image's (C,) scores.

    Attributes:
        bias: (C,) the score of an average training image.
        global_term: (C,) the contribution of the global feature.
        part_terms: (C, S) the contribution of each part.
    """

    bias: Tensor
    global_term: Tensor
    part_terms: Tensor


class Head(LazyBufferModule):
    """The interface of a categorizer's classifier.

    Attributes:
        kind: Names the class in a saved model.
    """

    kind: str

    def forward(self, global_features: Tensor, responses: Tensor) -> Tensor:
        raise NotImplementedError

    def decompose_scores(self, global_features: Tensor, responses: Tensor) -> ScoreDecomposition:
        """Split the scores of one image's (G,) `global_features` and (S,) `responses`, which may be on any device."""
        raise NotImplementedError

    def compute_importances(self, global_feature_dim: int, num_parts: int) -> Tensor:
        """Return the (C, S) importance of each part for each category, in float64 on the CPU."""
        raise NotImplementedError


class UntrainedHead(Head):
    """Scores every category 0, so that a model can be evaluated before its first training step."""

    kind = "untrained"

    def __init__(self, num_categories: int) -> None:
        super().__init__()
        self.num_categories = num_categories

    def forward(self, global_features: Tensor, responses: Tensor) -> Tensor:
        return global_features.new_zeros(len(global_features), self.num_categories)


class BoostedTreesHead(Head):
    """Boosted trees (Equation 2). The buffers are the fields of `Forest`.

    A node's `feature` indexes the concatenation of the global features and the responses.
    """

    kind = "boosted_trees"
    buffer_names = ("feature", "threshold", "balance", "cover", "alpha")

    feature: Tensor
    threshold: Tensor
    balance: Tensor
    cover: Tensor
    alpha: Tensor

    @classmethod
    def from_forest(
        cls, forest: Forest, first_candidate_column: int, selected_indices: Tensor, global_feature_dim: int
    ) -> Self:
        """Convert a forest that was trained on all candidates into a head for the selected ones.

        Args:
            forest: Its columns are global features, followed by the candidates.
            first_candidate_column: The forest's column of candidate 0.
            selected_indices: (S,) sorted candidates, including all that the forest uses.
            global_feature_dim: G.
        """
        candidate_indices = (forest.feature - first_candidate_column).long()
        part_columns = global_feature_dim + torch.searchsorted(selected_indices, candidate_indices)
        feature = torch.where(forest.feature < first_candidate_column, forest.feature, part_columns.int())
        return cls(**forest._replace(feature=feature, alpha=forest.alpha.float())._asdict())

    @property
    def forest(self) -> Forest:
        """The trees on the CPU."""
        forest = Forest(**{name: self.get_buffer(name).cpu() for name in self.buffer_names})
        return forest._replace(alpha=forest.alpha.double())

    def _compute_leaf_indices(self, columns: Tensor, rounds: slice) -> Tensor:
        """Return the (trees, B) leaves that (G + S, B) `columns` reach in the trees of `rounds`."""
        # A node without a split has the feature -1 and an infinite threshold, so any column sends it left.
        features = self.feature[rounds].flatten(0, 1).long().clamp_min(0)
        thresholds = self.threshold[rounds].flatten(0, 1)
        tree_count, node_count = features.shape
        positions = features.new_zeros(tree_count, columns.shape[1])
        for level in range(node_count.bit_length()):
            level_width = 2**level
            node_indices = positions + (level_width - 1)
            values = columns.gather(0, features.gather(1, node_indices))
            goes_right = values >= thresholds.gather(1, node_indices)
            positions = positions + level_width * goes_right.long()
        return positions

    def forward(self, global_features: Tensor, responses: Tensor) -> Tensor:
        columns = torch.cat([global_features, responses], dim=1).T
        num_rounds, num_categories = self.alpha.shape
        image_count = columns.shape[1]
        leaf_values = torch.where(self.balance > 0, self.alpha[..., None], -self.alpha[..., None])
        # In float32, the sum of thousands of votes would differ from the sum of the explanation's terms.
        sum_dtype = get_widest_dtype(columns.device)

        scores = columns.new_zeros(num_categories, image_count, dtype=sum_dtype)
        rounds_per_chunk = max(1, MAX_TREE_IMAGE_PAIRS // (num_categories * image_count))
        for start in range(0, num_rounds, rounds_per_chunk):
            rounds = slice(start, start + rounds_per_chunk)
            votes = leaf_values[rounds].flatten(0, 1).gather(1, self._compute_leaf_indices(columns, rounds))
            scores = scores + votes.view(-1, num_categories, image_count).to(sum_dtype).sum(dim=0)
        return scores.T

    def decompose_scores(self, global_features: Tensor, responses: Tensor) -> ScoreDecomposition:
        forest = self.forest
        used_columns = forest.get_used_features()
        inputs = torch.cat([global_features, responses]).cpu()
        contributions, bias = forest.compute_contributions(inputs[used_columns, None])
        terms = _scatter_columns(contributions[..., 0], used_columns, len(inputs))
        global_terms, part_terms = terms.split([len(global_features), len(responses)], dim=1)
        return ScoreDecomposition(bias, global_terms.sum(dim=1), part_terms)

    def compute_importances(self, global_feature_dim: int, num_parts: int) -> Tensor:
        """Return the paper's importance: each part's reduction of the misclassified weight."""
        forest = self.forest
        importances = _scatter_columns(
            forest.compute_importances(), forest.get_used_features(), global_feature_dim + num_parts
        )
        return importances[:, global_feature_dim:]


def _scatter_columns(values: Tensor, column_indices: Tensor, column_count: int) -> Tensor:
    """Return a matrix of `column_count` columns that has `values` at `column_indices` and zeros elsewhere."""
    return values.new_zeros(len(values), column_count).index_copy_(1, column_indices, values)


def compute_chi2_features(values: Tensor) -> Tensor:
    """Map non-negative `values` to (..., 3) features whose inner product approximates 2xy / (x + y).

    This is the homogeneous kernel map of Vedaldi and Zisserman (2012).
    """
    phases = CHI2_SAMPLE_INTERVAL * values.clamp_min(1e-30).log()
    amplitudes = (2 * CHI2_SAMPLE_INTERVAL * values / math.cosh(math.pi * CHI2_SAMPLE_INTERVAL)).sqrt()
    constant_terms = (CHI2_SAMPLE_INTERVAL * values).sqrt()
    return torch.stack([constant_terms, amplitudes * phases.cos(), amplitudes * phases.sin()], dim=-1)


def _compute_unit_variance_scale(centered_inputs: Tensor) -> Tensor:
    """Return the factor that scales (N, F) `centered_inputs` to a total variance of 1."""
    return centered_inputs.square().sum(dim=1).mean().clamp_min(1e-12).rsqrt()


class LinearHead(Head):
    """A linear function of the global features and of K features of each response: itself, or its chi-squared map."""

    kind = "linear"
    buffer_names = ("bias", "global_mean", "global_weight", "min_response", "part_mean", "part_weight", "importance")

    bias: Tensor  # (C,)
    global_mean: Tensor  # (G,)
    global_weight: Tensor  # (G, C)
    min_response: Tensor  # (S,) the origin of the chi-squared map; empty for a linear kernel
    part_mean: Tensor  # (S, K)
    part_weight: Tensor  # (S, K, C)
    importance: Tensor  # (C, S)

    @classmethod
    def fit(
        cls,
        global_features: Tensor,
        responses: Tensor,
        signed_labels: Tensor,
        loss: Loss,
        penalty: float | None,
        global_scale: float = 1.0,
        use_chi2_kernel: bool = False,
        part_mask: Tensor | None = None,
    ) -> Self:
        """Fit a head to N samples. The global features and the responses are each scaled to a total variance of 1.

        Args:
            global_features: (N, G).
            responses: (N, S).
            signed_labels: (N, C).
            loss: See `fit_linear_classifier`.
            penalty: See `fit_linear_classifier`. None selects it by cross-validation.
            global_scale: Multiplies the global features after that scaling.
            use_chi2_kernel: Apply an additive chi-squared kernel to the responses.
            part_mask: (S, C) the parts that each category may use; None for all.
        """
        head = cls(min_response=responses.amin(dim=0)) if use_chi2_kernel else cls()
        part_features = head._map_responses(responses)
        sample_count, num_parts, features_per_part = part_features.shape
        global_feature_dim = global_features.shape[1]
        num_categories = signed_labels.shape[1]

        head.global_mean = global_features.mean(dim=0)
        head.part_mean = part_features.mean(dim=0)
        global_inputs = global_features - head.global_mean
        part_features = part_features - head.part_mean
        part_inputs = part_features.flatten(1)
        global_input_scale = global_scale * _compute_unit_variance_scale(global_inputs)
        part_input_scale = _compute_unit_variance_scale(part_inputs)
        inputs = torch.cat([global_inputs * global_input_scale, part_inputs * part_input_scale], dim=1)

        input_gains: Tensor | float = 1.0
        if part_mask is not None:
            # The parts that a category may use have the same total variance, however many they are.
            part_gains = part_mask / part_mask.float().mean(dim=0).clamp_min(1e-9).sqrt()
            global_gains = part_gains.new_ones(global_feature_dim, num_categories)
            input_gains = torch.cat([global_gains, part_gains.repeat_interleave(features_per_part, dim=0)])
        if penalty is None:
            penalty = select_penalty(inputs, signed_labels, loss, input_gains)
        classifier = fit_linear_classifier(inputs, signed_labels, loss, penalty, input_gains)

        head.bias = classifier.bias
        head.global_weight = classifier.weight[:global_feature_dim] * global_input_scale
        part_weight = classifier.weight[global_feature_dim:] * part_input_scale
        head.part_weight = part_weight.view(num_parts, features_per_part, num_categories)
        covariances = torch.einsum("nsk,nsl->skl", part_features, part_features) / sample_count
        head.importance = torch.einsum("skc,skl,slc->cs", head.part_weight, covariances, head.part_weight).clamp_min(0)
        return head

    def _map_responses(self, responses: Tensor) -> Tensor:
        """Return the (..., S, K) features of (..., S) `responses`."""
        if len(self.min_response):
            return compute_chi2_features((responses - self.min_response).clamp_min(0))
        return responses[..., None]

    def forward(self, global_features: Tensor, responses: Tensor) -> Tensor:
        scores = self.bias + (global_features - self.global_mean) @ self.global_weight
        if responses.shape[1]:
            part_inputs = (self._map_responses(responses) - self.part_mean).flatten(1)
            scores = scores + part_inputs @ self.part_weight.flatten(0, 1)
        return scores

    def decompose_scores(self, global_features: Tensor, responses: Tensor) -> ScoreDecomposition:
        device = self.bias.device
        global_term = (global_features.to(device) - self.global_mean) @ self.global_weight
        part_features = self._map_responses(responses.to(device)) - self.part_mean
        part_terms = torch.einsum("sk,skc->cs", part_features, self.part_weight)
        return ScoreDecomposition(self.bias.cpu().double(), global_term.cpu().double(), part_terms.cpu().double())

    def compute_importances(self, global_feature_dim: int, num_parts: int) -> Tensor:
        """Return the variance of each part's contribution over the training samples."""
        return self.importance.cpu().double()


TRAINED_HEADS: dict[str, type[Head]] = {head.kind: head for head in (BoostedTreesHead, LinearHead)}
