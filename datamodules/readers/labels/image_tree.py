"""The directories that contain images, as a tree."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from datamodules.readers.labels.class_names import create_class_key
from datamodules.readers.split_names import KeywordSplits

# Names of directories that only wrap other files.
WRAPPER_NAME_PATTERN = re.compile(r"images?|imgs?|jpegimages|photos|pictures|data|datasets?|raw|files|all")
# Names of directories whose images have no class, such as `seg_pred`.
UNLABELED_NAME_PATTERN = re.compile(
    r"(?:.*[ _-])?(?:unlabell?ed|unknown|unsorted|pred|predict|predictions?|inference|samples?|docs?|figures|assets)"
    r"(?:[ _-]?(?:images|data|set))?"
)


@dataclass(eq=False)
class ImageTree:
    """A directory, the `images` directly in it, and those subdirectories that have an image somewhere below them."""

    path: Path
    images: list[Path] = field(default_factory=list)
    children: list[ImageTree] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path.absolute().name

    @cached_property
    def key(self) -> str:
        """The name, in the form in which class names are compared."""
        return create_class_key(self.name)

    @cached_property
    def child_keys(self) -> set[str]:
        return {child.key for child in self.children}

    @cached_property
    def image_count(self) -> int:
        """The number of images at any depth."""
        return len(self.images) + sum(child.image_count for child in self.children)

    @property
    def is_subdivided(self) -> bool:
        """Whether there are several subdirectories, and they hold most of the images."""
        return len(self.children) > 1 and 2 * len(self.images) < self.image_count

    @property
    def has_wrapper_name(self) -> bool:
        return WRAPPER_NAME_PATTERN.fullmatch(self.key) is not None

    @property
    def has_unlabeled_name(self) -> bool:
        return UNLABELED_NAME_PATTERN.fullmatch(self.key) is not None

    @cached_property
    def split_by_child(self) -> dict[ImageTree, str]:
        """The subdirectories whose own names have a split's keyword."""
        keyword_splits = KeywordSplits(child.name for child in self.children)
        splits = {child: keyword_splits.infer_split([child.name]) for child in self.children}
        return {child: split for child, split in splits.items() if split is not None}

    def walk(self) -> Iterator[ImageTree]:
        """Yield this directory and all those below it, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()

    def list_images(self) -> list[Path]:
        """Return the images at any depth."""
        return [path for tree in self.walk() for path in tree.images]

    def unwrap(self) -> ImageTree:
        """Descend past wrappers, as from `seg_train` to `seg_train/seg_train`. A leaf is no wrapper."""
        tree = self
        while len(tree.children) == 1 and tree.children[0].children:
            tree = tree.children[0]
        return tree


def build_image_tree(root: Path, image_paths: Iterable[Path]) -> ImageTree:
    """Return the tree of `image_paths`, which are below `root`."""
    tree_by_path = {root: ImageTree(root)}

    def get_tree(path: Path) -> ImageTree:
        if path not in tree_by_path:
            tree_by_path[path] = ImageTree(path)
            get_tree(path.parent).children.append(tree_by_path[path])
        return tree_by_path[path]

    for image_path in image_paths:
        get_tree(image_path.parent).images.append(image_path)
    return tree_by_path[root]
