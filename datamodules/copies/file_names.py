"""Copies that their file names give away, whatever an augmentation did to their pixels."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

ROBOFLOW_SUFFIX = r"[._-]rf[._-][0-9a-f]{8}|\.rf\.[0-9a-z]{20}"  # A version has hashes, and a raw export has ids.
ROBOFLOW_STEM = re.compile(rf"(?P<source>.+?)(?:_(?:jpe?g|png|bmp|webp|tiff?))?(?:{ROBOFLOW_SUFFIX})")
AUGMENTOR_STEM = re.compile(r".+_original_(?P<source>.+)\.\w+_[0-9a-f]{8}-[0-9a-f-]{27}")

AUGMENTATION_WORD = "aug(?:mented|mentation)?"
TRANSFORM_WORD = (
    "(?:h|v|horizontal_?|vertical_?)?flip(?:ped)?|mirror(?:ed)?|rot(?:ated?)?|crop(?:ped)?|blur(?:red)?|nois[ey]"
    "|bright(?:ness)?|contrast|zoom(?:ed)?|shear(?:ed)?|shift(?:ed)?|resized|copy"
)
AUGMENTATION_SUFFIX = re.compile(rf"(?P<source>.+?)(?:[ _.-]+{AUGMENTATION_WORD}[ _-]?\d{{0,2}})+")
TRANSFORM_SUFFIX = re.compile(rf"(?P<source>.+?)[ _.-]+(?:{AUGMENTATION_WORD}|{TRANSFORM_WORD})(?![a-z]).*")
TRANSFORM_PREFIX = re.compile(rf"(?:{AUGMENTATION_WORD}|{TRANSFORM_WORD})(?: of)?(?:[_-]?\d+)?[ _-](?P<source>.+)")
UNNUMBERED_PREFIX = re.compile(rf"(?:{AUGMENTATION_WORD}|{TRANSFORM_WORD})[ _-](?P<source>.+)")


def _match_source_stems(stem: str, *patterns: re.Pattern[str]) -> list[str]:
    matches = [pattern.fullmatch(stem) for pattern in patterns]
    return [match["source"] for match in matches if match]


def find_name_groups(paths: Sequence[Path]) -> list[list[int]]:
    """Return lists of indices into `paths` whose names derive from one source name. The lists may overlap.

    Roboflow's and Augmentor's names are unmistakable, and link files in any directories. A word such as `flipped`
    links a file to an original that exists: the one in its directory, or else the only one of that name. Equal names
    alone link nothing, because many datasets number each directory from 1.
    """
    stems = [path.stem.casefold() for path in paths]
    indices_by_stem = defaultdict(list)
    index_by_location = {}
    for index, (path, stem) in enumerate(zip(paths, stems, strict=True)):
        indices_by_stem[stem].append(index)
        index_by_location[path.parent, stem] = index

    groups: dict[Hashable, set[int]] = defaultdict(set)
    for index, (path, stem) in enumerate(zip(paths, stems, strict=True)):
        exported_name = ROBOFLOW_STEM.match(stem) or AUGMENTOR_STEM.fullmatch(stem)
        if exported_name:
            groups[exported_name["source"]].add(index)
            continue
        for source_stem in _match_source_stems(stem, AUGMENTATION_SUFFIX):
            groups[path.parent, source_stem].add(index)
        for source_stem in _match_source_stems(stem, TRANSFORM_SUFFIX, TRANSFORM_PREFIX, UNNUMBERED_PREFIX):
            original_index = index_by_location.get((path.parent, source_stem))
            if original_index is None and len(indices_by_stem.get(source_stem, ())) == 1:
                original_index = indices_by_stem[source_stem][0]
            if original_index is not None:
                groups[original_index].update((original_index, index))
    return [sorted(group) for group in groups.values() if len(group) > 1]
