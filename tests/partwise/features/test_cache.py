import errno
import os
import pickle
from pathlib import Path

import psutil
import pytest
import torch

from partwise.features.cache import TensorCache, compute_cache_key

KEY = compute_cache_key("example")
ENTRY = {"features": torch.arange(24.0).view(4, 6).half().T, "mask": torch.tensor([True, False])}


@pytest.fixture
def cache(tmp_path):
    cache = TensorCache(tmp_path)
    cache.put(KEY, ENTRY)
    return cache


def get_entry_path(cache):
    [path] = cache.root.rglob("*.safetensors")
    return path


@pytest.mark.parametrize("verify", [True, False])
def test_cache_get_returns_stored_entry_after_pickling(cache, verify):
    cache = pickle.loads(pickle.dumps(cache))
    torch.testing.assert_close(cache.get(KEY, verify=verify), ENTRY)
    assert cache.get(compute_cache_key("other"), verify=verify) is None


def test_cache_get_detects_changed_values_only_with_verify(cache):
    path = get_entry_path(cache)
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    assert cache.get(KEY) is None
    assert cache.get(KEY, verify=False)["mask"].tolist() == [True, True]


def test_cache_get_detects_truncation_without_verify(cache):
    path = get_entry_path(cache)
    path.write_bytes(path.read_bytes()[:-8])
    assert cache.get(KEY, verify=False) is None


def test_cache_is_unaffected_by_writes_to_returned_tensors(cache):
    cache.get(KEY, verify=False)["features"].zero_()
    torch.testing.assert_close(cache.get(KEY), ENTRY)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of memory mappings")
def test_cache_get_maps_file_without_copying(cache):
    features = cache.get(KEY, verify=False)["features"]

    mappings = Path("/proc/self/maps").read_text().splitlines()
    [address_range] = [line.split()[0] for line in mappings if line.endswith(str(get_entry_path(cache)))]
    start_address, end_address = (int(address, 16) for address in address_range.split("-"))

    assert start_address <= features.data_ptr() < end_address


def test_cache_get_or_compute_deletes_no_lock_file(tmp_path):
    """Deleting a held lock fails on Windows, and gives a waiting process ESTALE on NFS."""
    lock_inodes = {}

    def compute_entry():
        lock_inodes.update({path: path.stat().st_ino for path in tmp_path.rglob("*.lock")})
        return ENTRY

    TensorCache(tmp_path).get_or_compute_one(KEY, compute_entry)

    assert len(lock_inodes) == 1
    assert {path: path.stat().st_ino for path in tmp_path.rglob("*.lock")} == lock_inodes


def test_cache_get_or_compute_stays_below_open_file_limit_of_macos(tmp_path):
    keys = [compute_cache_key(str(number)) for number in range(300)]

    def compute_entries(indices):
        assert len(psutil.Process().open_files()) < 200
        return [{"index": torch.tensor([index])} for index in indices]

    entries = TensorCache(tmp_path).get_or_compute(keys, compute_entries)

    assert [entry["index"].item() for entry in entries] == list(range(300))


def test_cache_put_keeps_intact_entry_that_windows_cannot_replace(cache, monkeypatch):
    def reject_replacement(source, target):
        raise PermissionError(errno.EACCES, "Access is denied")

    monkeypatch.setattr(os, "replace", reject_replacement)

    cache.put(KEY, ENTRY)
    torch.testing.assert_close(cache.get(KEY), ENTRY)
    with pytest.raises(PermissionError):
        cache.put(compute_cache_key("other"), ENTRY)
