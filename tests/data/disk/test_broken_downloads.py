"""Downloads from a host that breaks off, and over TLS in a Python that has no certificates."""

import hashlib
import http.server
import random
import ssl
import subprocess
import threading

import pytest

from macml.runner.data.disk.download import fetch
from macml.runner.errors import BadInput

CONTENT = random.Random(0).randbytes(400_000)
CHECKSUM = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"


class Host(http.server.BaseHTTPRequestHandler):
    """Sends no more of each answer than the server's next allowance."""

    def do_GET(self):
        start = int(self.headers["Range"][len("bytes=") : -1]) if self.server.knows_ranges else 0
        self.server.starts.append(start)
        self.send_response(206 if self.server.knows_ranges else 200)
        self.send_header("Content-Length", str(len(CONTENT) - start))
        self.end_headers()
        self.wfile.write(CONTENT[start:][: next(self.server.allowances, None)])


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Host) as server:
        server.starts, server.allowances, server.knows_ranges = [], iter(()), True
        server.url = f"http://127.0.0.1:{server.server_port}/file.bin"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_it_goes_on_where_it_broke_off(host):
    host.allowances = iter([150_000, 150_000])
    assert fetch(host.url, CHECKSUM).read_bytes() == CONTENT
    assert host.starts == [0, 150_000, 300_000]


def test_so_does_the_next_run(host):
    host.allowances = iter([150_000, 0])
    with pytest.raises(BadInput, match="the next run continues it"):
        fetch(host.url, CHECKSUM)
    assert fetch(host.url, CHECKSUM).read_bytes() == CONTENT
    assert host.starts == [0, 150_000, 150_000]


def test_a_host_that_knows_no_ranges_sends_it_all_again(host):
    host.allowances, host.knows_ranges = iter([150_000]), False
    assert fetch(host.url, CHECKSUM).read_bytes() == CONTENT


def test_a_mirror_may_be_a_folder(tmp_path):
    (tmp_path / "a file").write_bytes(CONTENT)
    assert fetch((tmp_path / "a file").as_uri(), CHECKSUM).read_bytes() == CONTENT


def test_a_host_is_trusted_by_certifis_certificates(host, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=mirror -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    host.socket = context.wrap_socket(host.socket, server_side=True)
    url = host.url.replace("http:", "https:")
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(BadInput, match="CERTIFICATE_VERIFY_FAILED"):
        fetch(url, CHECKSUM)
    monkeypatch.setattr("requests.adapters.DEFAULT_CA_BUNDLE_PATH", str(certificate))  # certifi.where()
    assert fetch(url, CHECKSUM).read_bytes() == CONTENT
