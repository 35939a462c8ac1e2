import json
import sys

import pytest
import torch
from torch import nn

from partwise import InputError, saving
from partwise.saving.builders import get_class_path
from tests.helpers import load_json


class ScaledActivation(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope = slope

    def forward(self, values):
        return self.slope * values.relu()


class CustomBuilder(saving.ModelBuilder):
    def __init__(self, slope):
        self.slope = slope

    def create_model(self, source):
        model = saving.build_stock_model(source.spec)
        model.head.reduce[1] = ScaledActivation(self.slope)
        return model


@pytest.fixture
def stock_model(stored_archive):
    return saving.load_model(stored_archive / "scalenet")


@pytest.fixture
def custom_model(stock_model):
    stock_model.head.reduce[1] = ScaledActivation(0.5)
    stock_model.builder = saving.BuilderRecord(get_class_path(CustomBuilder), {"slope": 0.5})
    return stock_model


def save_with_class_path(model, directory, class_path):
    saving.save(model, directory)
    spec = load_json(directory / "model.json")
    spec["builder"]["class_path"] = class_path
    (directory / "model.json").write_text(json.dumps(spec))


def test_custom_model_is_rebuilt_by_its_builder_after_each_save(custom_model, tmp_path):
    saving.save(custom_model, tmp_path / "first")
    saving.save(saving.load_model(tmp_path / "first"), tmp_path / "second")
    loaded_model = saving.load_model(tmp_path / "second")

    images = [torch.rand(3, 40, 50)]
    assert loaded_model.head.reduce[1].slope == 0.5
    torch.testing.assert_close(loaded_model(images), custom_model(images))


def test_builder_defined_in_script_is_found_in_imported_module(custom_model, tmp_path):
    save_with_class_path(custom_model, tmp_path, "__main__.CustomBuilder")
    assert isinstance(saving.load_model(tmp_path).head.reduce[1], ScaledActivation)


def test_load_names_missing_builder_without_importing_it(custom_model, tmp_path, monkeypatch):
    (tmp_path / "unimported_models.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    save_with_class_path(custom_model, tmp_path, "unimported_models.Builder")

    with pytest.raises(InputError, match="--import unimported_models"):
        saving.load_model(tmp_path)
    assert "unimported_models" not in sys.modules


def test_load_rejects_imported_class_that_is_no_builder(custom_model, tmp_path):
    save_with_class_path(custom_model, tmp_path, get_class_path(ScaledActivation))
    with pytest.raises(InputError, match="ScaledActivation"):
        saving.load_model(tmp_path)


def test_load_rejects_custom_layer_without_builder(stock_model, tmp_path):
    stock_model.head.reduce[1] = ScaledActivation(0.5)
    saving.save(stock_model, tmp_path)
    with pytest.raises(InputError, match=r"'head\.reduce\.1' was saved as a ScaledActivation"):
        saving.load_model(tmp_path)


def test_stock_model_does_not_need_its_builder(stock_model, tmp_path):
    stock_model.builder = saving.BuilderRecord("unimported_models.Builder", {}, overrides_create_model=False)
    saving.save(stock_model, tmp_path)
    assert type(saving.load_model(tmp_path)) is type(stock_model)
