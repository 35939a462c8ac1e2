import hashlib
import io
import random
import shutil
import tarfile
import threading
import zipfile
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from datamodules import MIT67
from datamodules.download import ARCHIVES_BY_DATASET, STAGING_DIRECTORY_NAME, RemoteArchive, download_archives
from experiments import catalog
from partwise import InputError
from partwise.io.files import list_files
from tests.processes import get_file_signatures, run_with_random_kills

MEMBERS = {"set/a.txt": b"a" * 5000, "set/deep/b.txt": b"b" * 5000}


class MockFileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        range_header = self.headers["Range"]
        self.server.range_headers.append(range_header)
        body = self.server.files.get(self.path.removeprefix("/"))
        if body is None:
            self.send_error(HTTPStatus.NOT_FOUND)
            return

        offset = 0
        if range_header and self.server.supports_ranges:
            offset = int(range_header.removeprefix("bytes=").removesuffix("-"))
        if offset >= len(body):
            self.send_response(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
            self.send_header("Content-Range", f"bytes */{len(body)}")
        else:
            self.send_response(HTTPStatus.PARTIAL_CONTENT if offset else HTTPStatus.OK)
        self.send_header("Content-Length", str(len(body[offset:])))
        self.end_headers()
        self.wfile.write(body[offset : self.server.disconnect_offset])

    def log_message(self, *_):
        """Suppress the request log."""


class MockFileServer(ThreadingHTTPServer):
    """Serves `files` on the loopback interface, and records the `Range` header of each request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockFileHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.range_headers = []
        self.disconnect_offset = None
        self.supports_ranges = True

    def add_file(self, name, body):
        self.files[name] = body
        return RemoteArchive(f"{self.url}/{name}", hashlib.md5(body).hexdigest())


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with MockFileServer() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


def create_tar(members, mode="w", symlink_target=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar_file:
        if symlink_target is not None:
            symlink = tarfile.TarInfo("link")
            symlink.type = tarfile.SYMTYPE
            symlink.linkname = symlink_target
            tar_file.addfile(symlink)
        for name, body in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(body)
            tar_file.addfile(member, io.BytesIO(body))
    return buffer.getvalue()


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zip_file:
        for name, body in members.items():
            zip_file.writestr(name, body)
    return buffer.getvalue()


def read_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in list_files(directory)}


def test_download_command_completes_after_random_kills(server, tmp_path):
    rng = random.Random(0)
    expected = {f"indoor/{index}.bin": rng.randbytes(50_000) for index in range(300)}
    server.add_file("indoorCVPR_09.tar", create_tar(expected))
    for name in ("TrainImages.txt", "TestImages.txt"):
        expected[name] = name.encode()
        server.add_file(name, expected[name])

    def get_arguments(output_directory):
        return ["download", "mit67", f"--out={output_directory}", f"--mirror={server.url}"]

    def check_extracted_files(output_directory):
        assert all(expected[name] == body for name, body in read_files(output_directory).items())
        return get_file_signatures(list_files(output_directory))

    for output_directory in run_with_random_kills(get_arguments, check_extracted_files, tmp_path):
        assert read_files(output_directory) == expected


@pytest.mark.parametrize(
    ("name", "body"),
    [("a.tar", create_tar(MEMBERS)), ("a.tgz", create_tar(MEMBERS, "w:gz")), ("a.zip", create_zip(MEMBERS))],
    ids=["tar", "tgz", "zip"],
)
def test_download_extracts_once_and_keeps_existing_files(server, tmp_path, name, body):
    archive = server.add_file(name, body)
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "a.txt").write_bytes(b"existing")

    for _ in range(2):
        download_archives([archive], tmp_path)

    assert read_files(tmp_path) == MEMBERS | {"set/a.txt": b"existing"}
    assert server.range_headers == [None]
    assert not (tmp_path / STAGING_DIRECTORY_NAME / name).exists()


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_resumes_after_disconnect(server, tmp_path, supports_ranges):
    archive = server.add_file("a.tar", create_tar(MEMBERS))
    server.supports_ranges = supports_ranges
    server.disconnect_offset = 3000
    with pytest.raises(InputError, match="Rerun the command to resume"):
        download_archives([archive], tmp_path)
    assert read_files(tmp_path) == {}

    server.disconnect_offset = None
    download_archives([archive], tmp_path)

    assert server.range_headers == [None, "bytes=3000-"]
    assert read_files(tmp_path) == MEMBERS


@pytest.mark.parametrize(("extra_bytes", "expected_request_count"), [(b"", 1), (b"too long", 2)])
def test_download_reuses_staged_archive_only_if_size_matches(server, tmp_path, extra_bytes, expected_request_count):
    body = create_tar(MEMBERS)
    archive = server.add_file("a.tar", body)
    (tmp_path / STAGING_DIRECTORY_NAME).mkdir()
    (tmp_path / STAGING_DIRECTORY_NAME / "a.tar").write_bytes(body + extra_bytes)

    download_archives([archive], tmp_path)

    assert read_files(tmp_path) == MEMBERS
    assert len(server.range_headers) == expected_request_count


def test_download_discards_archive_with_wrong_checksum(server, tmp_path):
    body = create_tar(MEMBERS)
    archive = server.add_file("a.tar", body)
    server.files["a.tar"] = body.replace(b"aaaa", b"aaab")
    with pytest.raises(InputError, match="checksum"):
        download_archives([archive], tmp_path)
    assert read_files(tmp_path) == {}

    server.files["a.tar"] = body
    download_archives([archive], tmp_path)

    assert read_files(tmp_path) == MEMBERS


def test_download_extracts_nothing_outside_output_directory(server, tmp_path):
    output_directory = tmp_path / "a" / "b" / "out"
    rejected_bodies = [create_tar({"../../../x": b"x"}), create_tar({"link/x": b"x"}, symlink_target=str(tmp_path))]
    sanitized_archives = [
        server.add_file("b.tar", create_tar({f"{tmp_path}/y": b"y"})),
        server.add_file("a.zip", create_zip({"../../../z": b"z"})),
    ]

    for body in rejected_bodies:
        with pytest.raises(InputError, match="cannot read this archive"):
            download_archives([server.add_file("a.tar", body)], output_directory)
    download_archives(sanitized_archives, output_directory)

    assert len(list_files(tmp_path)) == 2
    assert list_files(tmp_path) == list_files(output_directory)


def test_download_rejects_insufficient_disk_space(server, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100))

    with pytest.raises(InputError, match=r"needs .*B more"):
        download_archives([server.add_file("a.tar", create_tar(MEMBERS))], tmp_path)


def test_download_command_reports_missing_archive_and_then_writes_loadable_dataset(
    cli, server, color_class_dataset, tmp_path
):
    arguments = ("download", "mit67", "--out", tmp_path, "--mirror", server.url)
    exit_code, _, stderr = cli(*arguments)
    assert exit_code == 1
    assert "404" in stderr
    assert "indoorCVPR_09.tar" in stderr

    images = read_files(color_class_dataset / "test")
    image_names = list(images)
    server.add_file("indoorCVPR_09.tar", create_tar({f"Images/{name}": body for name, body in images.items()}))
    server.add_file("TrainImages.txt", "\n".join(image_names[::2]).encode())
    server.add_file("TestImages.txt", "\n".join(image_names[1::2]).encode())
    exit_code, _, stderr = cli(*arguments)

    assert exit_code == 0, stderr
    assert len(MIT67(tmp_path).train_samples) == 11


def test_download_command_suggests_similar_dataset_name(cli, tmp_path):
    _, _, stderr = cli("download", "voc07", "--out", tmp_path)

    assert "Did you mean 'voc2007'" in stderr


def test_catalog_lists_every_downloadable_dataset():
    assert tuple(ARCHIVES_BY_DATASET) == catalog.DOWNLOADS
