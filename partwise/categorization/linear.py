"""Linear classifiers that are fitted for all categories together, so that each iteration is one matrix product."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Loss = Literal["softmax", "logistic", "hinge"]

MAX_ITERATIONS = 200
CANDIDATE_PENALTIES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
NUM_FOLDS = 4
BIAS_PENALTY = 1e-4  # Keeps the bias of a category without samples finite.


class LinearClassifier(NamedTuple):
    weight: Tensor  # (F, C)
    bias: Tensor  # (C,)


def _compute_loss_sum(scores: Tensor, signed_labels: Tensor, loss: Loss) -> Tensor:
    if loss == "softmax":
        return F.cross_entropy(scores, signed_labels.argmax(dim=1), reduction="sum")
    margins = scores * signed_labels
    losses = F.softplus(-margins) if loss == "logistic" else F.relu(1 - margins).square()
    return (losses * signed_labels.abs()).sum()


@torch.enable_grad()
def fit_linear_classifier(
    inputs: Tensor, signed_labels: Tensor, loss: Loss, penalty: float, input_gains: Tensor | float = 1.0
) -> LinearClassifier:
    """Minimize the summed loss plus `penalty` / 2 times the squared weights, with L-BFGS.

    Args:
        inputs: (N, F).
        signed_labels: (N, C) +1, -1, or 0 to ignore.
        loss: `softmax` needs one label for each sample. The others are one-vs-rest; `hinge` is the squared hinge.
        penalty: The inverse of scikit-learn's C.
        input_gains: (F, C) multiplies each input for each category. A gain of 0 excludes the input.
    """
    num_categories = signed_labels.shape[1]
    weight = inputs.new_zeros(inputs.shape[1], num_categories, requires_grad=True)
    bias = inputs.new_zeros(num_categories, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=MAX_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
    )

    def evaluate_objective() -> Tensor:
        optimizer.zero_grad()
        loss_sum = _compute_loss_sum(inputs @ (weight * input_gains) + bias, signed_labels, loss)
        objective = loss_sum + penalty / 2 * weight.square().sum() + BIAS_PENALTY / 2 * bias.square().sum()
        objective.backward()
        return objective.detach()

    optimizer.step(evaluate_objective)
    return LinearClassifier(weight.detach() * input_gains, bias.detach())


def select_penalty(inputs: Tensor, signed_labels: Tensor, loss: Loss, input_gains: Tensor | float = 1.0) -> float:
    """Return the penalty with the lowest cross-validated loss, decreasing the penalty until that loss increases."""
    # Numbering the samples in the order of their categories stratifies the folds.
    fold_indices = signed_labels.argmax(dim=1).argsort(stable=True).argsort() % NUM_FOLDS
    best_penalty = CANDIDATE_PENALTIES[0]
    best_loss = torch.inf
    for penalty in CANDIDATE_PENALTIES:
        holdout_loss = 0.0
        for fold_index in range(NUM_FOLDS):
            is_holdout = fold_indices == fold_index
            weight, bias = fit_linear_classifier(
                inputs[~is_holdout], signed_labels[~is_holdout], loss, penalty, input_gains
            )
            holdout_scores = inputs[is_holdout] @ weight + bias
            holdout_loss += float(_compute_loss_sum(holdout_scores, signed_labels[is_holdout], loss))
        if holdout_loss > best_loss:
            break
        best_penalty = penalty
        best_loss = holdout_loss
    return best_penalty
