"""The split of a file or directory: as `data.splits` names it, or else from the keywords in its path."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from partwise.errors import InputError, check_argument, format_suggestion

# The value of `data.splits`. YAML reads a directory name such as 2024 as an integer.
SplitPaths = Mapping[str, str | int | Sequence[str | int]]

SPLITS = ("train", "val", "test")
SPLIT_BY_KEYWORD = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "minival": "val",
    "dev": "val",
    "eval": "val",
    "evaluation": "val",
    "test": "test",
    "testing": "test",
    "holdout": "test",
}
EVALUATION_KEYWORDS = ("eval", "evaluation")  # They mean `test` in a dataset that has `val` and no `test`.
# Pairs of keywords that name one split, such as COCO's `test-dev`.
KEYWORD_BY_COMPOUND = {"train val": "trainval", "test dev": "test", "hold out": "holdout"}
# Words that describe any dataset. A name that has only these and a keyword is certain to name a split.
GENERIC_WORD_PATTERN = (
    "(?:sub)?sets?|data(?:sets?)?|images?|imgs?|lists?|files?|splits?|labels?|annotations?|anns?"
    "|instances|person|keypoints|coco|voc|yolo|jsonl?|xml|txt|[ct]sv"
)
WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_a-zA-Z]+")
JOINED_KEYWORD_PATTERN = re.compile(
    rf"(?:{GENERIC_WORD_PATTERN})?({'|'.join(SPLIT_BY_KEYWORD)})(?:{GENERIC_WORD_PATTERN})?"
)
ANY_KEYWORD = "*"


def _parse_words(name: str) -> tuple[str, ...]:
    """Return the lowercase words of `name`, without generic ones: `carsTestset2.json` gives `cars` and `test`."""
    return _select_words(" ".join(WORD_PATTERN.findall(name)).lower())


@lru_cache(maxsize=1024)  # The names of most files differ only in their digits.
def _select_words(text: str) -> tuple[str, ...]:
    for compound, keyword in KEYWORD_BY_COMPOUND.items():
        text = re.sub(rf"\b{compound}\b", keyword, text)
    words = []
    for word in text.split():
        match = JOINED_KEYWORD_PATTERN.fullmatch(word)
        if match is not None:
            words.append(match[1])
        elif not re.fullmatch(GENERIC_WORD_PATTERN, word):
            words.append(word)
    return tuple(words)


def _find_keyword_templates(words: tuple[str, ...]) -> list[tuple[str, tuple[str, ...]]]:
    """Return each keyword among `words`, last first, and `words` with a wildcard in its position."""
    return [
        (word, (*words[:index], ANY_KEYWORD, *words[index + 1 :]))
        for index, word in reversed(list(enumerate(words)))
        if word in SPLIT_BY_KEYWORD
    ]


class KeywordSplits:
    """Infers splits from keywords such as `train` and `valid`.

    A keyword among other words may be part of a title, as in `crash-test-cars.json`. It names a split only if another
    name of the same type has the keyword of another split, as `cars_train.json` and `cars_test.json` do.

    Args:
        names: The names of the dataset's directories, and of its files other than images.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._keywords_by_template: dict[tuple[str, ...], set[str]] = defaultdict(set)
        self._splits_by_suffix: dict[str, set[str]] = defaultdict(set)
        for name in names:
            for keyword, template in _find_keyword_templates(_parse_words(name)):
                self._keywords_by_template[template].add(keyword)
                self._splits_by_suffix[self._get_suffix(name)].add(SPLIT_BY_KEYWORD[keyword])

    @staticmethod
    def _get_suffix(name: str) -> str:
        suffix = Path(name).suffix.lower()
        return suffix if suffix[1:].isalpha() else ""  # A directory may be called `cars.v2`.

    def _get_split(self, keyword: str, template: tuple[str, ...]) -> str:
        other_keywords = self._keywords_by_template[template].difference(EVALUATION_KEYWORDS)
        other_splits = {SPLIT_BY_KEYWORD[other_keyword] for other_keyword in other_keywords}
        is_third_split = keyword in EVALUATION_KEYWORDS and "val" in other_splits and "test" not in other_splits
        return "test" if is_third_split else SPLIT_BY_KEYWORD[keyword]

    def infer_split(self, components: Sequence[str]) -> str | None:
        """Return the split of the relative path with these `components`. The last keyword has priority."""
        title_split = None
        for name in reversed(components):
            templates = _find_keyword_templates(_parse_words(name))
            for keyword, template in templates:
                if template == (ANY_KEYWORD,) or len(self._keywords_by_template[template]) > 1:
                    return self._get_split(keyword, template)
            if templates and title_split is None:
                own_splits = {SPLIT_BY_KEYWORD[keyword] for keyword, _ in templates}
                if self._splits_by_suffix[self._get_suffix(name)] - own_splits:
                    title_split = self._get_split(*templates[0])
        return title_split


def _resolve_split_path(root: Path, split: str, name: str) -> Path:
    """Return the file or directory `name` as a path that starts with `root`."""
    absolute_path = Path(os.path.normpath(root.absolute() / Path(name).expanduser()))
    for base_directory in (Path(os.path.normpath(root.absolute())), root.resolve()):
        if absolute_path.is_relative_to(base_directory):
            path = root / absolute_path.relative_to(base_directory)
            break
    else:
        raise InputError(f"data.splits.{split} must be below data.root ({root}), got '{name}'")
    if not path.exists():
        sibling_names = [sibling.name for sibling in path.parent.glob("*")]
        suggestion = format_suggestion(path.name, sibling_names)
        raise InputError(
            f"data.splits.{split}: {path} does not exist; give a path relative to data.root, "
            f"or pass --data.splits null to take the splits from the names.{suggestion}"
        )
    return path


def resolve_split_paths(root: Path, splits: SplitPaths) -> dict[Path, str]:
    """Validate `data.splits`, and return the split of each file or directory that it names."""
    split_by_path: dict[Path, str] = {}
    for split, value in splits.items():
        check_argument(split in SPLITS, "a key of data.splits", split, "train, val or test")
        for name in [value] if isinstance(value, (str, int, Path)) else value or []:
            path = _resolve_split_path(root, split, str(name))
            if split_by_path.setdefault(path, split) != split:
                raise InputError(f"data.splits names '{name}' for both {split_by_path[path]} and {split}; remove one")
    return split_by_path
