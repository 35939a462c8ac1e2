"""A directory of images for each class: unsplit, or with split directories above or below the class directories."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from datamodules.readers.directory import DatasetDirectory
from datamodules.readers.labels.class_names import (
    UNLABELED_NAMES,
    UNSPLIT,
    LabeledImage,
    collect_class_keys,
    create_labels,
)
from datamodules.readers.labels.image_tree import ImageTree, build_image_tree
from datamodules.readers.records import Labels
from datamodules.readers.split_names import SPLIT_BY_KEYWORD, SPLITS
from partwise.errors import InputError

# Names such as `fold_0` and `batch2`, which number the parts of one collection.
SERIES_NAME_PATTERN = re.compile(r"(?:fold|cv|batch|part|shard|chunk|day|session)[ _-]?\d+")
UNCLASSIFIED_REASON = "not in a class directory"


def _format_names(names: Iterable[str]) -> str:
    sorted_names = sorted(names)
    return ", ".join(sorted_names[:4]) + (", ..." if len(sorted_names) > 4 else "")


def _label_images(paths: Iterable[Path], class_name: str, split: str) -> list[LabeledImage]:
    return [LabeledImage(path, (class_name,), split) for path in paths]


def _is_stray(tree: ImageTree) -> bool:
    """Return whether `tree`, which is beside a dataset's directories, can be omitted without losing a class."""
    return tree.image_count == 1 or tree.has_unlabeled_name


def _is_series(names: Iterable[str]) -> bool:
    return all(SERIES_NAME_PATTERN.fullmatch(name) for name in names)


def _find_parallel_children(tree: ImageTree) -> list[ImageTree]:
    """Return the children of `tree` that hold the same subdirectories, if at least half of them do."""
    key_counts = Counter(key for child in tree.children for key in child.unwrap().child_keys)
    shared_keys = {key for key, count in key_counts.items() if count > 1}
    children = [child for child in tree.children if child.unwrap().child_keys & shared_keys]
    is_parallel = 2 * len(children) >= len(tree.children) and any(child.unwrap().is_subdivided for child in children)
    # The directories above `batch1` and `batch2` are classes.
    return children if is_parallel and not _is_series(shared_keys) else []


def _read_classes(tree: ImageTree, split: str, class_keys: Collection[str] = ()) -> list[LabeledImage]:
    """Label the images of one split by the class directories below `tree`.

    Args:
        tree: The split's directory.
        split: Its split.
        class_keys: The classes of the training split, if this is another split.
    """
    # A lone directory is a wrapper, unless it is a known class that has no known class below it.
    while len(tree.children) == 1:
        [child] = tree.children
        is_class = child.key in class_keys and child.child_keys.isdisjoint(class_keys)
        if is_class or not child.children:
            is_unlabeled = child.has_wrapper_name or child.has_unlabeled_name or child.key in SPLIT_BY_KEYWORD
            if not is_class and (is_unlabeled or child.key == tree.key):
                return []
            break
        tree = child

    parallel_children = _find_parallel_children(tree)
    if parallel_children and _is_series(child.key for child in parallel_children):
        _check_no_class_is_omitted(tree, parallel_children)
        return [image for child in parallel_children for image in _read_classes(child, split, class_keys)]
    class_trees = [child for child in tree.children if child.key not in UNLABELED_NAMES]
    return [image for child in class_trees for image in _label_images(child.list_images(), child.name, split)]


def check_children_are_classes(tree: ImageTree, root: Path) -> None:
    """Raise `InputError` if the children of `tree` hold the same subdirectories, and are not a series to be pooled."""
    children = _find_parallel_children(tree)
    if children and not _is_series(child.key for child in children):
        names = _format_names(child.name for child in children)
        subdirectory_names = _format_names({subtree.name for child in children for subtree in child.unwrap().children})
        raise InputError(
            f"{tree.path}: {names} hold the same subdirectories ({subdirectory_names}), so they are splits or folds, "
            "but their names do not give their roles; name the splits with --data.splits.train DIR --data.splits.test "
            f"DIR, or pass --data.splits.train {tree.path.relative_to(root)} if each directory in it is a class"
        )


def _list_file_keys(trees: Iterable[ImageTree]) -> set[tuple[str, int]]:
    return {(path.name, path.stat().st_size) for tree in trees for path in tree.list_images()}


def _check_no_class_is_omitted(tree: ImageTree, used_children: Sequence[ImageTree]) -> None:
    """Raise `InputError` if another child of `tree` has class directories, with images that are not copies."""
    used_keys = {subtree.key for child in used_children for subtree in child.unwrap().children}
    for child in tree.children:
        if child in used_children or child.image_count == 1:
            continue
        has_classes = any(subtree.child_keys & used_keys for subtree in child.walk())
        if has_classes and not _list_file_keys([child]) <= _list_file_keys(used_children):
            used_names = _format_names(used_child.name for used_child in used_children)
            raise InputError(
                f"{child.path}: holds the same class directories as {used_names}, but its name gives no split; "
                "name the splits with --data.splits.train DIR --data.splits.test DIR"
            )


def read_splits(trees: Sequence[tuple[ImageTree, str]], known_class_keys: Collection[str] = ()) -> list[LabeledImage]:
    """Label the images below pairs of a directory and its split. `known_class_keys` come from a table or list."""
    images = []
    for tree, split in trees:
        if split == "train":
            train_images = _read_classes(tree, split)
            if not train_images:
                raise InputError(
                    f"{tree.path}: contains images, but no directory for each class, and no table or list labels them; "
                    "move them into class directories, or add a CSV file with the columns file_name and label"
                )
            images += train_images
    class_keys = collect_class_keys(images).union(known_class_keys)
    for tree, split in trees:
        if split != "train":
            images += _read_classes(tree, split, class_keys)
    return images


def _parse_splits_above_classes(tree: ImageTree, root: Path) -> list[LabeledImage] | None:
    """Parse a tree such as `train/cat` and `test/cat`, or return None if it has another structure."""
    split_by_child = tree.split_by_child
    splits = set(split_by_child.values())
    other_children = [child for child in tree.children if child not in split_by_child]
    split_class_keys = {key for child in split_by_child for key in child.unwrap().child_keys}

    if "train" not in splits:
        # In `cat`, `dog` and `test/cat`, the class directories at the top are the training split.
        class_trees = [child for child in other_children if not child.has_unlabeled_name]
        if split_class_keys.isdisjoint(child.key for child in class_trees):
            return None
        images = [image for child in class_trees for image in _label_images(child.list_images(), child.name, "train")]
        class_keys = collect_class_keys(images)
        return images + [image for item in split_by_child.items() for image in _read_classes(*item, class_keys)]

    # Next to `bus` and `car`, `train` and `test` are classes, unless they hold the same subdirectories.
    key_counts = Counter(key for child in split_by_child for key in child.unwrap().child_keys)
    has_shared_classes = len(key_counts) > 1 and max(key_counts.values()) > 1
    has_train_classes = any(
        split == "train" and child.unwrap().is_subdivided for child, split in split_by_child.items()
    )
    are_others_flat = not any(child.unwrap().is_subdivided for child in other_children)
    are_others_strays = all(child.has_wrapper_name or _is_stray(child) for child in other_children)
    has_only_splits = are_others_strays or len(splits) == len(SPLITS) > len(other_children)
    if len(splits) < 2 or not (has_shared_classes or has_only_splits or (has_train_classes and are_others_flat)):
        return None
    _check_no_class_is_omitted(tree, list(split_by_child))
    if sum("fold" in child.key for child, split in split_by_child.items() if split == "train") > 1:
        raise InputError(
            f"{tree.path}: has a training directory for each of several folds; "
            "select one fold with --data.splits.train DIR --data.splits.test DIR"
        )
    for child in split_by_child:
        check_children_are_classes(child.unwrap(), root)
    return read_splits(list(split_by_child.items()))


def _parse_splits_below_classes(tree: ImageTree) -> list[LabeledImage]:
    """Parse a tree such as `cat/train` and `cat/test`."""
    images = []
    for class_tree in tree.children:
        split_parent = class_tree.unwrap()
        split_by_child = split_parent.split_by_child
        unsplit_trees = [child for child in split_parent.children if child not in split_by_child]
        for unsplit_tree in unsplit_trees if split_by_child else [class_tree]:
            if not _is_stray(unsplit_tree):
                raise InputError(
                    f"{unsplit_tree.path}: is in no split, though the other class directories have split directories "
                    "such as train and test; move its images into one, or out of --data.root"
                )
        for child, split in split_by_child.items():
            images += _label_images(child.list_images(), class_tree.name, split)
        if split_by_child and "train" not in split_by_child.values() and len(split_parent.images) > 1:
            images += _label_images(split_parent.images, class_tree.name, "train")
    return images


def _parse_nested_splits(tree: ImageTree, root: Path) -> list[LabeledImage] | None:
    """Parse a tree whose subdirectories have split directories, or return None if it has another structure."""
    parents = [child for child in tree.children if child.unwrap().split_by_child]
    datasets = [
        child
        for child in parents
        if any(split_tree.unwrap().is_subdivided for split_tree in child.unwrap().split_by_child)
    ]
    if len(datasets) > 1 or (datasets and len(parents) > 1):
        raise InputError(
            f"{tree.path}: {_format_names(child.name for child in parents)} each have their own split directories, "
            f"so they are separate datasets or folds; set --data.root to one of them, such as {datasets[0].path}"
        )
    if datasets and len(set(datasets[0].unwrap().split_by_child.values())) > 1:
        _check_no_class_is_omitted(tree, list(datasets[0].unwrap().split_by_child) + datasets)
        return _parse_splits_above_classes(datasets[0].unwrap(), root)
    # In `vehicles/train` beside `animals/cat`, or in `fold1/train` beside `fold1/bus`, `train` is a class.
    split_parents = [child.unwrap() for child in parents]
    split_count = sum(len(parent.split_by_child) for parent in split_parents)
    other_key_counts = Counter(
        child.key
        for parent in split_parents
        for child in parent.children
        if child not in parent.split_by_child and not _is_stray(child)
    )
    if split_count > 1 and 2 * len(parents) >= len(tree.children) and max(other_key_counts.values(), default=0) < 2:
        return _parse_splits_below_classes(tree)
    return None


def _find_dataset_child(tree: ImageTree, root: Path) -> ImageTree | None:
    """Return the child that holds all the class directories, as `images` does beside `docs/cover.png`."""
    subdivided_children = [child for child in tree.children if child.unwrap().is_subdivided]
    if len(subdivided_children) != 1:
        return None
    [dataset] = subdivided_children
    other_children = [child for child in tree.children if child is not dataset]
    has_dataset_name = dataset.has_wrapper_name or tree.split_by_child.get(dataset) == "train"
    are_others_unlabeled = all(_is_stray(child) or child in tree.split_by_child for child in other_children)
    if (has_dataset_name and are_others_unlabeled) or all(child.image_count == 1 for child in other_children):
        return dataset
    if has_dataset_name or are_others_unlabeled:
        raise InputError(
            f"{dataset.path}: has subdirectories and the directories beside it have none, so either could be the "
            f"classes; pass --data.splits.train {dataset.path.relative_to(root)} for those in it, "
            f"or --data.splits.train {tree.path.relative_to(root)} for it and those beside it"
        )
    return None


def _parse_tree(tree: ImageTree, root: Path) -> list[LabeledImage]:
    tree = tree.unwrap()
    if len(tree.children) < 2:
        [class_tree] = tree.children or [tree]
        return _label_images(class_tree.images, class_tree.name, UNSPLIT)

    images = _parse_splits_above_classes(tree, root) or _parse_nested_splits(tree, root)
    if images:
        return images
    check_children_are_classes(tree, root)
    dataset = _find_dataset_child(tree, root)
    return _read_classes(tree, UNSPLIT) if dataset is None else _parse_tree(dataset, root)


def _parse_named_splits(directory: DatasetDirectory, image_paths: Sequence[Path]) -> list[LabeledImage]:
    """Label the images in the directories that `data.splits` names."""
    paths_by_split_directory: dict[Path, list[Path]] = defaultdict(list)
    for tree in build_image_tree(directory.root, image_paths).walk():
        named_paths = [path for path in (tree.path, *tree.path.parents) if path in directory.split_by_path]
        if named_paths:
            paths_by_split_directory[named_paths[0]] += tree.images
    trees = [
        (build_image_tree(path, paths), directory.split_by_path[path])
        for path, paths in paths_by_split_directory.items()
    ]

    train_trees = [tree for tree, split in trees if split == "train"]
    if len(train_trees) < 2 or any(tree.children for tree in train_trees):
        return read_splits(trees)
    # Each named directory holds one class, as `cat/fold1` or `batch1/cat` does.
    is_below_class = len({tree.path.parent.name for tree in train_trees}) >= len({tree.name for tree in train_trees})
    return [
        image
        for tree, split in trees
        for image in _label_images(tree.list_images(), tree.path.parent.name if is_below_class else tree.name, split)
    ]


def label_by_directories(directory: DatasetDirectory, image_paths: Sequence[Path]) -> list[LabeledImage]:
    """Return those of `image_paths` that are in a class directory, with its name and their split."""
    if directory.has_explicit_splits:
        return _parse_named_splits(directory, image_paths)
    return _parse_tree(build_image_tree(directory.root, image_paths), directory.root)


def read_labels(directory: DatasetDirectory) -> Labels | None:
    """Take the classes, and the splits if there are any, from the directory names."""
    image_paths = directory.image_files
    if not image_paths:
        return None
    images = label_by_directories(directory, image_paths)
    for path in set(image_paths).difference(image.path for image in images):
        if not directory.has_explicit_splits or directory.infer_split(path) is not None:
            directory.mark_skipped(path, UNCLASSIFIED_REASON)
    return create_labels(images)
