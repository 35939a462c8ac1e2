"""Resumable downloads of the datasets that have a public archive."""

import hashlib
import logging
import math
import shutil
import tarfile
import zipfile
from collections.abc import Sequence
from functools import partial
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock

from partwise.errors import InputError, check_argument, format_suggestion, wrap_read_errors
from partwise.io.files import check_disk_space
from partwise.runtime.progress import show_progress

CHUNK_BYTES = 2**20
TIMEOUT_SECONDS = 60
STAGING_DIRECTORY_NAME = ".partwise-download"  # Readers skip hidden directories.


class RemoteArchive(NamedTuple):
    """A file to download, with its MD5 checksum if its authors publish one."""

    url: str
    md5: str | None = None

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


VOC_URL = "https://thor.robots.ox.ac.uk/pascal/VOC"
ARCHIVES_BY_DATASET = {
    "voc2007": [
        RemoteArchive(f"{VOC_URL}/voc2007/VOCtrainval_06-Nov-2007.tar", "c52e279531787c972589f7e41ab4ae64"),
        RemoteArchive(f"{VOC_URL}/voc2007/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f"),
    ],
    "voc2012": [RemoteArchive(f"{VOC_URL}/voc2012/VOCtrainval_11-May-2012.tar", "6cd6e144f989b92b3379bac3b3de84fd")],
    "mit67": [
        RemoteArchive("https://groups.csail.mit.edu/vision/LabelMe/NewImages/indoorCVPR_09.tar"),
        RemoteArchive("https://web.mit.edu/torralba/www/TrainImages.txt"),
        RemoteArchive("https://web.mit.edu/torralba/www/TestImages.txt"),
    ],
    "willow": [RemoteArchive("https://www.di.ens.fr/willow/research/stillactions/willowactions.zip")],
    "cub": [
        RemoteArchive(
            "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz", "97eceeb196236b17998738112f37df78"
        )
    ],
}

log = logging.getLogger("partwise")


def _download_file(url: str, path: Path) -> None:
    """Download `url` to `path`, resuming after the bytes that `path` already has."""
    offset_bytes = path.stat().st_size if path.exists() else 0
    headers = {"Range": f"bytes={offset_bytes}-"} if offset_bytes else {}
    try:
        response = urlopen(Request(url, headers=headers), timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE or offset_bytes == 0:
            raise
        is_complete = error.headers["Content-Range"] == f"bytes */{offset_bytes}"
        if not is_complete:
            path.unlink()
            _download_file(url, path)
        return

    # A server that ignores `Range` sends the whole file.
    mode = "ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb"
    with response, path.open(mode) as file:
        remaining_bytes = response.length or 0
        check_disk_space(path.parent, 2 * remaining_bytes, f"{path.name}, with its extracted files,")
        chunks = iter(partial(response.read, CHUNK_BYTES), b"")
        file.writelines(show_progress(chunks, f"{path.name}, MB", math.ceil(remaining_bytes / CHUNK_BYTES)))
        if response.length:
            raise ConnectionError(f"the connection closed {response.length:,} bytes early")


def _verify_checksum(archive: RemoteArchive, path: Path) -> None:
    if archive.md5 is None:
        return
    with path.open("rb") as file:
        actual_md5 = hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False)).hexdigest()
    if actual_md5 != archive.md5:
        raise InputError(
            f"{archive.url}: its checksum is {actual_md5}, not the published {archive.md5}; it was deleted"
        )


def _extract_archive(path: Path, output_directory: Path) -> None:
    """Extract a zip or tar file, or copy a text file.

    No member can escape `output_directory`: tarfile's `data` filter rejects such paths, and zipfile rewrites them.
    """
    with wrap_read_errors(path.name, "archive"):
        if path.suffix == ".txt":
            shutil.copy(path, output_directory)
        elif path.suffix == ".zip":
            with zipfile.ZipFile(path) as zip_file:
                check_disk_space(output_directory, sum(member.file_size for member in zip_file.infolist()), path.name)
                zip_file.extractall(output_directory)
        else:
            with tarfile.open(path) as tar_file:
                check_disk_space(output_directory, sum(member.size for member in tar_file), path.name)
                tar_file.extractall(output_directory, filter="data")


def _move_new_files(source_directory: Path, output_directory: Path) -> None:
    """Move the regular files of `source_directory`, except those that would replace an existing file."""
    source_paths = [path for path in source_directory.rglob("*") if path.is_file() and not path.is_symlink()]
    for source_path in source_paths:
        output_path = output_directory / source_path.relative_to(source_directory)
        if not output_path.exists(follow_symlinks=False):
            output_path.parent.mkdir(parents=True, exist_ok=True)
            source_path.rename(output_path)


def _download_and_extract(archive: RemoteArchive, output_directory: Path) -> None:
    staging_directory = output_directory / STAGING_DIRECTORY_NAME
    archive_path = staging_directory / archive.file_name
    try:
        _download_file(archive.url, archive_path)
    except (OSError, HTTPException) as error:
        raise InputError(
            f"cannot download {archive.url}: {error}. Rerun the command to resume, or set --mirror to another server."
        ) from error

    # Files reach `output_directory` by renaming, so that an interruption never leaves a truncated one there.
    extraction_directory = staging_directory / "unpacked"
    shutil.rmtree(extraction_directory, ignore_errors=True)
    extraction_directory.mkdir()
    try:
        _verify_checksum(archive, archive_path)
        _extract_archive(archive_path, extraction_directory)
    except InputError:
        archive_path.unlink()
        shutil.rmtree(extraction_directory)
        raise
    _move_new_files(extraction_directory, output_directory)
    shutil.rmtree(extraction_directory)


def download_archives(archives: Sequence[RemoteArchive], output_directory: Path) -> None:
    """Download `archives` and extract them into `output_directory`, resuming an interrupted attempt."""
    staging_directory = output_directory / STAGING_DIRECTORY_NAME
    staging_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(staging_directory / "lock"):
        for archive in archives:
            completion_marker = staging_directory / f"{archive.file_name}.done"
            if not completion_marker.exists():
                log.info("Downloading %s", archive.url)
                _download_and_extract(archive, output_directory)
                completion_marker.touch()
            (staging_directory / archive.file_name).unlink(missing_ok=True)


def download(name: str, output_directory: Path, mirror: str | None = None) -> None:
    """Download a dataset and extract it.

    Args:
        name: A key of `ARCHIVES_BY_DATASET`.
        output_directory: Receives the files. Existing ones are never replaced.
        mirror: The URL of a directory that has the dataset's archives under their original file names.
    """
    if name not in ARCHIVES_BY_DATASET:
        choices = ", ".join(ARCHIVES_BY_DATASET)
        suggestion = format_suggestion(name, ARCHIVES_BY_DATASET)
        raise InputError(f"cannot download '{name}'; choose one of {choices}.{suggestion}")
    archives = ARCHIVES_BY_DATASET[name]
    if mirror:
        check_argument(mirror.startswith(("http://", "https://")), "--mirror", mirror, "an http or https address")
        archives = [archive._replace(url=f"{mirror.rstrip('/')}/{archive.file_name}") for archive in archives]
    download_archives(archives, output_directory)
