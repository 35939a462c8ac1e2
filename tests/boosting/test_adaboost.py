import numpy as np
import pytest
import torch

from boosting.factory import BoosterFactory
from boosting.samplers import SAMPLERS
from tests.boosting.helpers import ENGINES, Problem, get_all_bins, make_booster, make_problem, run_rounds
from tests.boosting.reference import compute_min_split_error, compute_round_votes


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("depth", [1, 3])
def test_booster_weights_and_alphas_match_textbook_adaboost(engine, depth):
    problem = make_problem(0)
    booster = make_booster(problem, engine, budget=12, max_depth=depth)
    labels = problem.signed_labels.numpy()
    expected_weights = problem.initial_weights.numpy() * abs(labels)
    expected_margins = np.zeros(labels.shape)

    for round_index in range(8):
        expected_weights /= expected_weights.sum(axis=1, keepdims=True)
        actual_weights = booster.weights.get_normalized_weights()
        np.testing.assert_allclose(actual_weights, expected_weights, rtol=1e-9)
        np.testing.assert_allclose(actual_weights.sum(dim=1), 1)

        booster.step()
        votes = compute_round_votes(booster.get_forest(), round_index, problem.features)
        errors = (expected_weights * (votes != labels)).sum(axis=1)
        alpha = booster.get_forest().alpha[round_index].numpy()
        np.testing.assert_allclose(alpha, np.log((1 - errors) / errors) / 2, atol=1e-6)
        expected_weights *= np.exp(-alpha[:, None] * votes * labels)
        expected_margins += alpha[:, None] * votes
    np.testing.assert_allclose(booster.margins, expected_margins)


def test_booster_stumps_are_optimal_under_the_weights_of_their_round():
    problem = make_problem(1)
    booster = make_booster(problem, budget=None, max_depth=1)
    bins = get_all_bins(booster.matrix)

    for round_index in range(10):
        signed_weights = booster.weights.get_normalized_weights() * problem.signed_labels
        expected_errors = [compute_min_split_error(bins, weights) for weights in signed_weights.numpy()]
        booster.step()
        actual_errors = torch.sigmoid(-2 * booster.get_forest().alpha[round_index])
        np.testing.assert_allclose(actual_errors, expected_errors, atol=2e-6)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("budget", [1, 3, 11])
def test_booster_fills_the_budget_and_never_exceeds_it(budget, sampler, engine):
    problem = make_problem(budget, num_columns=60, num_categories=7)
    booster = make_booster(problem, engine, budget=budget, max_depth=3, sampler=SAMPLERS[sampler])

    for _ in range(15):
        stats = booster.step()
        assert stats.num_selected == len(booster.get_forest().get_used_features()) <= budget
    assert len(booster.budget) == budget


def test_booster_with_budget_of_one_selects_the_column_with_most_total_gain():
    features = np.random.default_rng(0).normal(size=(200, 6))
    signed_labels = torch.from_numpy(np.sign(features[:, [1, 4, 4, 4, 5]]).T.copy())

    booster = run_rounds(make_booster(Problem(features, signed_labels, torch.ones(200)), budget=1), 3)

    assert booster.get_forest().get_used_features().tolist() == [4]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("interrupt_at_round", [0, 3, 5, 12])
def test_booster_resume_matches_uninterrupted_fit(interrupt_at_round, sampler, engine):
    problem = make_problem(2, num_columns=90)
    arguments = {"engine": engine, "budget": 50, "sampler": SAMPLERS[sampler], "num_global": 10, "global_rounds": 5}
    uninterrupted = run_rounds(make_booster(problem, **arguments), 18)
    interrupted = run_rounds(make_booster(problem, **arguments), interrupt_at_round)

    resumed = make_booster(problem, **arguments)
    resumed.load_state_dict(interrupted.state_dict())
    run_rounds(resumed, 18 - interrupt_at_round)

    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("fusion_power", [0, 0.5, 1])
def test_booster_fusion_equals_two_fits_with_summed_margins(fusion_power):
    problem = make_problem(9)._replace(initial_weights=torch.ones(120))
    fused = run_rounds(make_booster(problem, budget=6, num_global=10, global_rounds=7, fusion_power=fusion_power), 7)

    global_stage = run_rounds(make_booster(problem._replace(features=problem.features[:, :10]), budget=10), 7)
    part_weights = global_stage.weights.get_normalized_weights() ** fusion_power * problem.signed_labels.abs()
    expected_weights = part_weights / part_weights.sum(dim=1, keepdim=True)
    torch.testing.assert_close(fused.weights.get_normalized_weights(), expected_weights)

    part_problem = Problem(problem.features[:, 10:], problem.signed_labels, part_weights)
    part_stage = run_rounds(make_booster(part_problem, budget=6), 1)
    torch.testing.assert_close(run_rounds(fused, 1).margins, global_stage.margins + part_stage.margins)

    part_features = run_rounds(fused, 10).get_forest().select_rounds(slice(7, None)).get_used_features()
    assert len(part_features) == 6
    assert part_features.min() >= 10


@pytest.mark.parametrize(("fusion", "expected_power"), [("bootstrap", 0.3), ("late", 0.0)])
def test_booster_factory_passes_every_hyperparameter(fusion, expected_power):
    problem = make_problem(3)
    arguments = {"budget": 7, "max_depth": 3, "num_bins": 5, "engine": "xgboost"}
    stage_arguments = {"num_global": 4, "global_rounds": 2, "seed": 11}
    expected = make_booster(
        problem, sampler=SAMPLERS["uniform"], fusion_power=expected_power, **arguments, **stage_arguments
    )

    factory = BoosterFactory(sampler="uniform", fusion=fusion, fusion_power=0.3, **arguments)
    actual = factory.create_booster(
        lambda start, stop: torch.from_numpy(problem.features).T[start:stop],
        problem.features.shape[1],
        problem.signed_labels,
        problem.initial_weights,
        **stage_arguments,
    )

    assert actual.config == expected.config
    torch.testing.assert_close(run_rounds(actual, 6).state_dict(), run_rounds(expected, 6).state_dict(), rtol=0, atol=0)
