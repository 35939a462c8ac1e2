import os
import stat
from pathlib import Path

import pytest

from boosting.atomic_write import write_atomically


def write_file(path, text, **options):
    with write_atomically(path, **options) as temporary_path:
        temporary_path.write_text(text)


@pytest.mark.parametrize(
    ("durable", "expected_flushes"), [(True, [("file", "old"), ("directory", "new")]), (False, [])]
)
def test_write_flushes_the_file_before_the_rename_and_the_directory_after(
    tmp_path, monkeypatch, durable, expected_flushes
):
    path = tmp_path / "result.json"
    path.write_text("old")
    flushes = []

    def record_flush(descriptor):
        is_directory = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        flushes.append(("directory" if is_directory else "file", path.read_text()))

    monkeypatch.setattr(os, "fsync", record_flush)

    write_file(path, "new", durable=durable)

    assert flushes == expected_flushes


def test_write_follows_a_symbolic_link_and_keeps_permissions(tmp_path):
    target_path = tmp_path / "shared" / "target.txt"
    write_file(target_path, "old")
    target_path.chmod(0o640)
    link_path = tmp_path / "link.txt"
    link_path.symlink_to("shared/target.txt")

    write_file(link_path, "new")

    assert link_path.is_symlink()
    assert target_path.read_text() == "new"
    assert stat.S_IMODE(target_path.stat().st_mode) == 0o640


def test_write_retries_a_rename_that_a_reader_blocks(tmp_path, monkeypatch):
    def deny_once(*_):
        monkeypatch.undo()
        raise PermissionError

    monkeypatch.setattr(Path, "replace", deny_once)

    write_file(tmp_path / "metrics.csv", "new")

    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]
