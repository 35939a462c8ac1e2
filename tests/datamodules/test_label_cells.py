import pytest

from datamodules.readers.labels.label_cells import parse_label_cells


@pytest.mark.parametrize(
    ("cells", "has_plural_header", "expected_names"),
    [
        (["cat,dog", "cat", "bird"], False, ("cat", "dog")),
        (["cat, dog", "cat", "fish, bird"], True, ("cat", "dog")),
        (["tench, Tinca tinca", "cat"], True, ("tench, Tinca tinca",)),
        (["maillot, tank suit", "maillot", "tench, Tinca", "tabby, tabby cat"], False, ("maillot, tank suit",)),
        (["red car", "blue car", "red bus", "blue bus"], True, ("red car",)),
        (["haze road", "clear road water", "haze water", "clear"], True, ("haze", "road")),
    ],
)
def test_parse_label_cells_splits_only_lists_of_names(cells, has_plural_header, expected_names):
    assert parse_label_cells(cells, has_plural_header)[cells[0]] == expected_names
