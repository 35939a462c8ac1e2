"""A disk cache of tensors, such as frozen features, that all runs and processes share."""

import hashlib
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from partwise.io.cache_root import get_cache_root
from partwise.io.files import check_disk_space, write_atomically
from partwise.runtime.nfs import refresh_directory

MAX_LOCK_COUNT = 100  # Each lock is an open file, and macOS allows a process 256 by default.

CacheEntry = dict[str, Tensor]
# Maps indices into a sequence of keys to the entries of those keys.
ComputeEntries = Callable[[list[int]], Iterable[CacheEntry]]


def compute_cache_key(*key_parts: str | bytes) -> str:
    """Return the SHA-256 of `key_parts`, which must include everything that the entry depends on."""
    hasher = hashlib.sha256()
    for key_part in key_parts:
        hasher.update(key_part.encode() if isinstance(key_part, str) else key_part)
        hasher.update(b"\0")
    return hasher.hexdigest()


def _compute_checksum(entry: CacheEntry) -> str:
    arrays = {name: entry[name].numpy() for name in sorted(entry)}
    return str([(name, array.shape, array.dtype.name, zlib.crc32(array)) for name, array in arrays.items()])


class TensorCache:
    """Maps keys to named tensors, with one safetensors file per key below `root`.

    Writes are atomic and reads are memory-mapped. An instance holds no open file, so it can be pickled and sent to
    DataLoader workers. Tensors must have a dtype that NumPy supports.
    """

    def __init__(self, root: Path) -> None:
        self.root = root

    def _get_entry_path(self, key: str) -> Path:
        return self.root / key[:2] / f"{key}.safetensors"

    def __contains__(self, key: str) -> bool:
        return self._get_entry_path(key).exists()

    def check_disk_space(self, num_bytes: float) -> None:
        """Raise `InputError` unless `num_bytes` are free in the cache's file system."""
        self.root.mkdir(parents=True, exist_ok=True)
        check_disk_space(self.root, num_bytes, "the cache, which PARTWISE_CACHE can move,")

    def get(self, key: str, verify: bool = True) -> CacheEntry | None:
        """Return the entry as copy-on-write memory-mapped CPU tensors, or None if it is missing or corrupt.

        Args:
            key: A result of `compute_cache_key`.
            verify: Whether to compare the checksum, which reads all the data. With False only the header is read,
                which detects a truncated file but not changed values.
        """
        try:
            with safe_open(self._get_entry_path(key), framework="pt") as file:
                entry = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                if verify and file.metadata() != {"checksum": _compute_checksum(entry)}:
                    return None
                return entry
        except OSError, SafetensorError:
            return None

    def put(self, key: str, entry: CacheEntry) -> None:
        """Store `entry`, whose tensors may be on any device, replacing any entry of `key`."""
        entry = _move_to_cpu(entry)
        serialized_entry = save(entry, metadata={"checksum": _compute_checksum(entry)})
        try:
            with write_atomically(self._get_entry_path(key), durable=False) as temporary_path:
                temporary_path.write_bytes(serialized_entry)
        except PermissionError:
            # Windows cannot replace a file that a process has mapped. An intact one has the same contents.
            if self.get(key) is None:
                raise

    @contextmanager
    def _lock_keys(self, keys: Iterable[str]) -> Iterator[None]:
        """Hold an inter-process lock on each of the first `MAX_LOCK_COUNT` unique `keys`.

        The empty lock files stay. Windows cannot delete an open file, and on NFS a waiting process would get ESTALE.
        """
        with ExitStack() as stack:
            for key in sorted(keys)[:MAX_LOCK_COUNT]:  # A global order prevents deadlock.
                lock_path = self._get_entry_path(key).with_suffix(".lock")
                lock_path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(lock_path))
                refresh_directory(lock_path.parent)  # The lock's previous holder may be on another machine.
            yield

    def _get_existing_entries(self, keys: Iterable[str]) -> dict[str, CacheEntry]:
        entries = {key: self.get(key) for key in keys}
        return {key: entry for key, entry in entries.items() if entry is not None}

    def get_or_compute(self, keys: Sequence[str], compute: ComputeEntries) -> list[CacheEntry]:
        """Return the entry of each key on the CPU. A missing entry is computed once, however many processes ask.

        Args:
            keys: May contain duplicates.
            compute: Called at most once, with the indices into `keys` of the missing entries.
        """
        entries = self._get_existing_entries(set(keys))
        key_indices = {key: key_index for key_index, key in enumerate(keys) if key not in entries}
        with self._lock_keys(key_indices):
            entries |= self._get_existing_entries(key_indices)  # Written by others while this process was blocked
            missing_indices = [key_index for key, key_index in key_indices.items() if key not in entries]
            if missing_indices:
                for key_index, computed_entry in zip(missing_indices, compute(missing_indices), strict=True):
                    key = keys[key_index]
                    entries[key] = _move_to_cpu(computed_entry)
                    self.put(key, entries[key])
        return [entries[key] for key in keys]

    def get_or_compute_one(self, key: str, compute: Callable[[], CacheEntry]) -> CacheEntry:
        """Return the entry of `key` on the CPU, storing the result of `compute()` if it is missing."""
        return self.get_or_compute([key], lambda _: [compute()])[0]


def _move_to_cpu(entry: CacheEntry) -> CacheEntry:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in entry.items()}


def get_shared_cache() -> TensorCache:
    return TensorCache(get_cache_root() / "features")


def compute_with_cache(cache: TensorCache | None, keys: Sequence[str], compute: ComputeEntries) -> list[CacheEntry]:
    """Return `cache.get_or_compute(keys, compute)`, or compute every entry if `cache` is None."""
    if cache is None:
        return list(compute(list(range(len(keys)))))
    return cache.get_or_compute(keys, compute)


def shuffle_per_process[T](jobs: Sequence[T]) -> list[T]:
    """Shuffle cache-filling `jobs` independently of any seed, so that concurrent trials do not wait for one lock."""
    return random.SystemRandom().sample(jobs, len(jobs))
