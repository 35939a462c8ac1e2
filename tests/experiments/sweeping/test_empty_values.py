"""Empty and null values in sweep files and recipes."""

import pytest

from experiments.config import load_config
from experiments.sweeping.running import plan_sweep
from partwise import InputError

RECIPE = "model:\n  class_path: lightning_modules.Detect\n{model}data:\n  class_path: datamodules.PartData\n{rest}"


@pytest.fixture
def plan(tmp_path):
    def plan_text(text):
        (tmp_path / "study.yaml").write_text(f"recipe: deepvoting\n{text}\n")
        return plan_sweep(tmp_path / "study.yaml", tmp_path / "out", ["--data.root=x"])

    return plan_text


@pytest.fixture
def load(tmp_path):
    def load_text(model="", rest=""):
        (tmp_path / "recipe.yaml").write_text(RECIPE.format(model=model, rest=rest))
        return load_config(tmp_path / "recipe.yaml", ["--data.root=x"])

    return load_text


@pytest.mark.parametrize(
    "text", ["name:", "name: ''", "name: ' '", "settings:\n  model:\n  trainer:", "table: {rows: '', metric: }\nseeds:"]
)
def test_sweep_with_empty_value_equals_sweep_without_key(plan, text):
    scheduler = plan(text)
    assert scheduler.planner.sweep == plan("").planner.sweep
    assert scheduler.example_trial.config.wandb.group == "study"


def test_sweep_accepts_empty_variant_and_empty_search_options(plan):
    trials = plan("grid:\n  size:\n    default:\n    small: {model.kernel_size: 5}").trials
    search = plan("search:\n  method:\n  trials:\n  space: {model.dropout: [0.1]}").search

    assert [trial.config.flat_settings["model.kernel_size"] for trial in trials] == [15, 5]
    assert (search.method, search.trials) == ("optuna", 20)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid: {null: [1]}", "a key of grid must be a name"),
        ("grid: {1: [1]}", "a key of grid must be a name"),
        ("shared: {'': scalenet}", "a key of shared must be a name"),
        ("shared: {model.scale_run: }", "shared.model.scale_run must be the name or path of a recipe"),
        ("search: {space: {null: [1]}}", "a key of search.space must be a name"),
        ("settings: {model.dropout: }", "model.dropout is empty"),
        ("grid: {model.kernel_size: [11, null]}", "model.kernel_size is empty"),
    ],
)
def test_sweep_rejects_empty_value_by_its_key(plan, text, message):
    with pytest.raises(InputError, match=message):
        plan(text)


def test_recipe_with_empty_sections_equals_recipe_without_them(load):
    config = load("  init_args:\n", "  init_args:\ntrainer:\noptimizer: {}\nbest_metric: ''\nwandb:\n  factors:\n")
    assert config.text == load().text


@pytest.mark.parametrize(
    ("sections", "key"),
    [
        ({"model": "  init_args: {backbone: }\n"}, "model.backbone"),
        ({"rest": "  init_args: {levels: }\n"}, "data.levels"),
        ({"rest": "trainer: {devices: }"}, "trainer.devices"),
        ({"rest": "optimizer: {class_path: SGD, init_args: {lr: }}"}, "optimizer.lr"),
    ],
)
def test_recipe_rejects_null_by_its_key(load, sections, key):
    with pytest.raises(InputError, match=f"{key} is empty; give it a value, or remove it"):
        load(**sections)
