import functools
import hashlib
import http.server
import socket
import tarfile
import threading

import pytest
from data.samples import write_tar

from macml.configs.data_types import Published
from macml.runner.data import cifar
from macml.runner.data.disk import archives
from macml.runner.data.disk.download import fetch
from macml.runner.errors import BadInput
from macml.runner.records.files import cache_home


def cached_files():
    return [path for path in cache_home().rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_an_entry_cannot_leave_the_folder(tmp_path):
    with pytest.raises(BadInput, match="points outside"):
        archives.unpack(write_tar(tmp_path / "a.tar.gz", {"fine": b"1", "../escaped": b"2"}))
    assert not cached_files()


def test_links_are_refused(tmp_path):
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(link)
    with pytest.raises(BadInput, match="is a link"):
        archives.unpack(tmp_path / "a.tar")


@pytest.mark.parametrize(
    ("limit", "message"), [("ALWAYS_ALLOWED_BYTES", "200 times"), ("MAX_FILES", "more than 1 ")]
)
def test_the_limits_hold(limit, message, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, limit, 1)
    with pytest.raises(BadInput, match=message):
        archives.unpack(write_tar(tmp_path / "a.tar.gz", {"a": bytes(1 << 20), "b": b"1"}))
    assert not cached_files()


def test_a_damaged_archive_is_named(tmp_path):
    (tmp_path / "a.zip").write_bytes(b"PK not really")
    with pytest.raises(BadInput, match=r"a\.zip cannot be unpacked"):
        archives.unpack(tmp_path / "a.zip")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "file.bin").write_bytes(b"content")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_file_is_fetched_once(mirror, tmp_path):
    checksum = f"sha256:{hashlib.sha256(b'content').hexdigest()}"
    path = fetch(f"{mirror}/file.bin", checksum)
    (tmp_path / "file.bin").unlink()
    assert fetch(f"{mirror}/file.bin", checksum) == path
    assert path.read_bytes() == b"content"


def test_a_wrong_checksum_leaves_nothing(mirror):
    with pytest.raises(BadInput, match="arrived damaged"):
        fetch(f"{mirror}/file.bin", "sha256:00")
    assert not cached_files()


def test_with_no_network_the_message_names_data_root(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(BadInput, match=r"cannot be downloaded.*data\.root"):
            cifar.read(Published(name="cifar10", url=f"http://127.0.0.1:{deaf.getsockname()[1]}"))
