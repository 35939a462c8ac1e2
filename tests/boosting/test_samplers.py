import numpy as np
import pytest
import torch

from boosting import EpsilonGreedy, Offer, Uniform
from boosting.samplers import SAMPLERS, resolve_sampler
from tests.boosting.helpers import make_booster, make_problem, offer_odd_columns, run_rounds
from tests.boosting.reference import compute_round_votes


def test_max_exploit_explores_exactly_when_the_error_stops_decreasing():
    problem = make_problem(5, num_columns=200)._replace(initial_weights=torch.ones(120))
    booster = make_booster(problem, budget=200)
    labels = problem.signed_labels.numpy()
    is_labeled = labels != 0
    margins = np.zeros(labels.shape)
    errors = []
    should_explore = True
    exploration_count = 0

    for round_index in range(25):
        previous_selected_count = len(booster.budget)
        assert booster.step().explored == should_explore
        if should_explore:
            margins = np.zeros(labels.shape)
            errors = []
            exploration_count += 1
        else:
            assert len(booster.budget) == previous_selected_count
            alpha = booster.get_forest().alpha[round_index, :, None].numpy()
            margins += alpha * compute_round_votes(booster.get_forest(), round_index, problem.features)
            is_misclassified = (margins * labels <= 0) & is_labeled
            errors.append((is_misclassified.sum(axis=1) / is_labeled.sum(axis=1)).mean())
        should_explore = len(errors) > 1 and errors[-1] >= errors[-2] - 1e-12
    assert 2 < exploration_count < 10


def test_tieu_viola_selects_at_most_one_new_column_per_category():
    problem = make_problem(6, num_columns=200, num_categories=4)
    booster = make_booster(problem, budget=200, max_depth=3, sampler=SAMPLERS["tieu_viola"])

    added_counts = np.diff([booster.step().num_selected for _ in range(10)], prepend=0)

    assert added_counts.min() >= 1
    assert added_counts.max() == 4


@pytest.mark.parametrize(("epsilon", "min_count", "max_count"), [(0, 1, 1), (0.5, 12, 28), (1, 40, 40)])
def test_epsilon_greedy_explores_with_probability_epsilon(epsilon, min_count, max_count):
    booster = make_booster(make_problem(7, num_columns=900), budget=900, sampler=EpsilonGreedy(epsilon))
    exploration_count = sum(booster.step().explored for _ in range(40))
    assert min_count <= exploration_count <= max_count


def test_uniform_samples_a_new_subset_in_every_round():
    offers = []

    def record_offer(progress):
        offers.append(Uniform(0.2)(progress))
        return offers[-1]

    booster = run_rounds(make_booster(make_problem(8, num_columns=100), budget=100, sampler=record_offer), 4)

    assert len({frozenset(offer.columns.tolist()) for offer in offers}) == 4
    for round_features, offer in zip(booster.get_forest().feature, offers, strict=True):
        assert len(offer.columns.unique()) == 20
        assert torch.isin(round_features[round_features >= 0], offer.columns).all()


def test_booster_rejects_offer_outside_the_candidates():
    booster = make_booster(make_problem(0), sampler=lambda progress: Offer([3, 25]))
    with pytest.raises(ValueError, match="outside the candidates, 0 to 24"):
        booster.step()


def test_resolve_sampler_accepts_name_import_path_and_callable():
    assert resolve_sampler("uniform") is SAMPLERS["uniform"]
    assert resolve_sampler("tests.boosting.helpers.offer_odd_columns") is offer_odd_columns
    assert resolve_sampler(offer_odd_columns) is offer_odd_columns


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ("max-exploit", "one of .*max_exploit.* got 'max-exploit'"),
        (None, "one of .* got None"),
        ("missing_module.sample", "cannot import sampler 'missing_module.sample'.*PYTHONPATH"),
        ("boosting.samplers.missing_function", "cannot import sampler .*no attribute 'missing_function'"),
        ("boosting.samplers.SAMPLERS", "a function.* got 'boosting.samplers.SAMPLERS'"),
        ("boosting.Uniform", "got the class 'boosting.Uniform'"),
    ],
)
def test_resolve_sampler_rejects_invalid_value(sampler, message):
    with pytest.raises(ValueError, match=message):
        resolve_sampler(sampler)
