"""W&B's mode, project and entity, from the recipe, the environment and the settings files."""

import pytest

from experiments.training.wandb_settings import get_forwarded_environment, resolve_destination
from partwise.errors import InputError


@pytest.fixture(autouse=True)
def write_settings(tmp_path, monkeypatch):
    """A function that writes a settings file below `tmp_path`, which is the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_CONFIG_DIR", "global")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path / "logs"))

    def write_file(directory, **settings):
        (tmp_path / directory).mkdir(parents=True, exist_ok=True)
        lines = ["[default]", *(f"{name} = {value}" for name, value in settings.items())]
        (tmp_path / directory / "settings").write_text("\n".join(lines))

    return write_file


@pytest.mark.parametrize("directory", ["wandb", ".wandb", "global", "logs/wandb"])
@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_settings_file_prevents_an_upload_here_and_in_trials(write_settings, directory, mode):
    write_settings(directory, mode=mode)

    assert resolve_destination("cars", None).mode == mode
    assert get_forwarded_environment()["WANDB_MODE"] == mode


def test_mode_variable_overrides_the_settings_file(write_settings, monkeypatch):
    write_settings("wandb", mode="offline")
    monkeypatch.setenv("WANDB_MODE", "online")
    assert resolve_destination(None, None).mode == "online"

    monkeypatch.setenv("WANDB_MODE", "ofline")
    with pytest.raises(InputError, match="WANDB_MODE"):
        resolve_destination(None, None)


def test_wandb_enabled_and_wandb_init_do_not_start_an_upload(write_settings):
    write_settings("global", mode="disabled")
    write_settings("wandb", mode="online", project="cars", entity="lab")

    assert resolve_destination(None, None)[:3] == ("offline", "cars", "lab")
    assert resolve_destination("buses", None)[:3] == ("online", "buses", "lab")
    assert get_forwarded_environment().keys().isdisjoint({"WANDB_MODE", "WANDB_PROJECT"})


def test_trials_get_the_server_and_absolute_paths_but_no_api_key(write_settings, monkeypatch, tmp_path):
    write_settings("global", base_url="http://127.0.0.1:1", api_key="b" * 40)
    monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
    monkeypatch.setenv("WANDB_TAGS", "paper")

    environment = get_forwarded_environment()

    assert environment["WANDB_BASE_URL"] == "http://127.0.0.1:1"
    assert environment["WANDB_TAGS"] == "paper"
    assert environment["WANDB_CONFIG_DIR"] == str(tmp_path.resolve() / "global")
    assert not {"a" * 40, "b" * 40} & set(environment.values())


@pytest.mark.parametrize("entity", [None, "team"])
def test_project_may_name_its_team(entity):
    assert resolve_destination("team/cars", entity)[1:3] == ("cars", "team")


@pytest.mark.parametrize("project", ["other/cars", "a/b/c", "cars/", "/cars", "cars#1", "x" * 129])
def test_invalid_project_is_rejected(project):
    with pytest.raises(InputError, match=r"wandb\.project"):
        resolve_destination(project, "team")
