"""Combination of the evidence from bytes, names and pixels into groups of copies."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from datamodules.copies.file_names import find_name_groups
from datamodules.copies.thumbnails import find_thumbnail_pairs
from partwise.scenes import CategorizationSample, DetectionSample

ImageSample = DetectionSample | CategorizationSample
IndexPair = tuple[int, int]

# Roboflow writes at most 50 versions. A larger group shares a generic name, or comes from a fixed camera.
MAX_GROUP_SIZE = 51


def _label_components(pairs: Sequence[IndexPair], node_count: int) -> list[int]:
    """Return the lowest node in each node's connected component, by union-find with path halving."""
    parents = list(range(node_count))

    def find_root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for pair in pairs:
        lower_root, higher_root = sorted(map(find_root, pair))
        parents[higher_root] = lower_root
    return [find_root(node) for node in range(node_count)]


def _find_byte_pairs(samples: Sequence[ImageSample]) -> Iterator[IndexPair]:
    first_index_by_digest: dict[str, int] = {}
    for index, sample in enumerate(samples):
        first_index = first_index_by_digest.setdefault(sample.digest, index)
        if first_index != index:
            yield first_index, index


def _find_name_pairs(samples: Sequence[ImageSample]) -> Iterator[IndexPair]:
    indices = list({sample.path: index for index, sample in enumerate(samples)}.values())
    for group in find_name_groups([samples[index].path for index in indices]):
        if len(group) <= MAX_GROUP_SIZE:
            yield from ((indices[group[0]], indices[member]) for member in group[1:])


def _get_class_set_ids(samples: Sequence[ImageSample]) -> list[int]:
    """Return an id for the set of part names in each of `samples`."""
    id_by_class_set: dict[frozenset[str], int] = {}
    class_set_ids = []
    for sample in samples:
        class_set = (
            frozenset(part.name for part in sample.parts) if isinstance(sample, DetectionSample) else frozenset()
        )
        class_set_ids.append(id_by_class_set.setdefault(class_set, len(id_by_class_set)))
    return class_set_ids


def _find_pixel_pairs(samples: Sequence[ImageSample]) -> Iterator[IndexPair]:
    indices = list({sample.digest: index for index, sample in enumerate(samples) if sample.thumbnail}.values())
    thumbnails = [samples[index].thumbnail for index in indices]
    class_set_ids = _get_class_set_ids([samples[index] for index in indices])
    thumbnail_pairs = find_thumbnail_pairs(thumbnails, class_set_ids).tolist()
    component_indices = _label_components(thumbnail_pairs, len(indices))
    component_sizes = Counter(component_indices)
    for first, second in thumbnail_pairs:
        # If more than two images match and they are the majority, looking alike is what these images do.
        if component_sizes[component_indices[first]] <= min(MAX_GROUP_SIZE, max(2, len(indices) // 2)):
            yield indices[first], indices[second]


def get_labels(sample: ImageSample) -> tuple[str, ...]:
    """Return the category labels of `sample`. A detection sample has none."""
    return sample.labels if isinstance(sample, CategorizationSample) else ()


def _find_pairs_by_key(
    samples: Sequence[ImageSample],
    find_pairs: Callable[[Sequence[ImageSample]], Iterable[IndexPair]],
    get_keys: Callable[[ImageSample], Iterable[Hashable]],
) -> Iterator[IndexPair]:
    """Apply `find_pairs` to each subset of `samples` that shares a key."""
    indices_by_key = defaultdict(list)
    for index, sample in enumerate(samples):
        for key in get_keys(sample):
            indices_by_key[key].append(index)
    for indices in indices_by_key.values():
        if len(indices) > 1:
            subset = [samples[index] for index in indices]
            yield from ((indices[first], indices[second]) for first, second in find_pairs(subset))


def find_copy_groups(samples: Sequence[ImageSample]) -> list[int]:
    """Return a group index for each of `samples`. Copies of one image, augmented or not, have the same index.

    Names link images that share a category label, since a crop can lose the others. Pixels link only images with equal
    labels, since categories may differ in nothing but color.
    """
    pairs = [
        *_find_byte_pairs(samples),
        *_find_pairs_by_key(samples, _find_name_pairs, lambda sample: get_labels(sample) or [None]),
        *_find_pairs_by_key(samples, _find_pixel_pairs, lambda sample: [get_labels(sample)]),
    ]
    return _label_components(pairs, len(samples))
