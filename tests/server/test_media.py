"""Every URL here leads to a server that the test starts on loopback. Other addresses are only ever classified."""

import gzip
import os
import socket
import struct
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import pytest
from aiohttp.abc import AbstractResolver

from bench.support import media
from runtime import InputError
from runtime.server.fetching import Fetcher, is_public
from runtime.server.settings import Settings
from tests.server.asking import CHAT, refusal, uri, user

WAV = media.wav(media.sound(0.5))
ALLOWED, PRIVATE = "127.0.0.1", "127.0.0.2"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, target = self.path.partition("?")
        self.send_response({"/redirect": 302, "/loop": 302, "/missing": 404}.get(path, 200))
        self.send_header("location", target or self.path)
        if path == "/huge":
            self.send_header("content-length", str(1 << 40))
        if path == "/zipped":
            self.send_header("content-encoding", "gzip")
        self.end_headers()
        with suppress(OSError):
            while path in ("/endless", "/drip"):
                self.wfile.write(bytes(1 if path == "/drip" else 1 << 16))
                time.sleep(0.01)
            self.wfile.write(gzip.compress(bytes(1 << 22)) if path == "/zipped" else WAV)

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    connections = 0

    def url(self, path="/a.wav", host=None):
        return f"http://{host or self.server_address[0]}:{self.server_address[1]}{path}"

    def verify_request(self, *_):
        self.connections += 1
        return True


@contextmanager
def mock_at(address):
    with Mock((address, 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def allowed():
    with mock_at(ALLOWED) as mock:
        yield mock


@pytest.fixture
def private():
    with mock_at(PRIVATE) as mock:
        yield mock
    assert mock.connections == 0


class Answers(AbstractResolver):
    """Gives the next list of addresses each time that it is asked."""

    def __init__(self, *answers):
        self.answers = list(answers)

    async def resolve(self, host, port=0, family=socket.AF_INET):
        usual = {"hostname": host, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}
        return [usual | {"host": address} for address in self.answers.pop(0)]

    async def close(self):
        pass


def fetcher(*answers, **settings):
    return Fetcher(Settings(media_networks=[ALLOWED], **settings), Answers(*answers))


def hearing(server, source, kind="audio"):
    return server.http.post(CHAT, json={"messages": user({"type": kind, kind: source}), "max_tokens": 1})


def test_which_addresses_are_public():
    ipv4 = "0.0.0.0 10.1.2.3 100.100.100.200 127.0.0.1 168.63.129.16 169.254.169.254 172.16.0.1 192.0.0.192 192.168.1.1"
    ipv6 = ":: ::1 fe80::1 fec0::1 fd00:ec2::254 ff0e::1 2001::1 64:ff9b:1::1"
    wrapped = "::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::"
    others = f"{ipv4} 198.18.0.1 224.0.1.1 255.255.255.255 {ipv6} {wrapped}".split()
    public = ["93.184.215.14", "2606:2800:21f::1", "::ffff:93.184.215.14", "64:ff9b::93.184.215.14"]
    assert [address for address in others + public if is_public(ip_address(address))] == public


def test_an_allowed_address_is_fetched_through_redirects(allowed):
    assert fetcher([ALLOWED])(allowed.url(f"/redirect?{allowed.url(host='media.test')}"), len(WAV)) == WAV


def test_a_private_address_is_refused_however_it_is_reached(allowed, private):
    named = private.url(host="inside.test")
    for url in (private.url(), named, allowed.url(f"/redirect?{private.url()}"), allowed.url(f"/redirect?{named}")):
        with pytest.raises(InputError, match="not public"):
            fetcher([PRIVATE])(url, 1 << 20)
    assert allowed.connections == 2


def test_the_address_checked_is_the_one_connected_to(allowed, private):
    fetch = fetcher([PRIVATE, ALLOWED], [PRIVATE])
    assert fetch(allowed.url(host="fickle.test"), 1 << 20) == WAV
    with pytest.raises(InputError, match="not public"):
        fetch(private.url(host="fickle.test"), 1 << 20)


def test_a_proxy_in_the_environment_is_not_used(allowed, monkeypatch):
    monkeypatch.setenv("http_proxy", allowed.url(""))
    with pytest.raises(InputError, match="not public"):
        fetcher([PRIVATE])(allowed.url(host="inside.test"), 1 << 20)
    assert allowed.connections == 0


def test_fetches_are_bounded(allowed, tmp_path):
    (tmp_path / "a.wav").write_bytes(WAV)
    problems = {
        "/huge": "larger than",
        "/endless": "larger than",
        "/loop": "TooManyRedirects",
        "/missing": "404",
        f"/redirect?file://{tmp_path}/a.wav": "NonHttpUrl",
    }
    for path, problem in problems.items():
        with pytest.raises(InputError, match=problem):
            fetcher()(allowed.url(path), 1 << 18)
    assert len(fetcher()(allowed.url("/zipped"), 1 << 18)) < 1 << 18
    with pytest.raises(InputError, match="does not fetch"):
        fetcher(media_urls=False)(allowed.url(), 1 << 18)


def test_a_requests_urls_share_their_time(allowed):
    fetch = fetcher(fetch_timeout=0.2)
    for path in ("/drip", "/a.wav"):
        with pytest.raises(InputError, match=r"0\.2 s"):
            fetch(allowed.url(path), 1 << 20)


def test_the_server_fetches_from_allowed_networks_alone(server, scripted, allowed, private):
    for part in (
        {"audio_url": {"url": private.url()}},
        {"input_audio": {"data": private.url()}},
        {"video": [private.url()]},
    ):
        assert "not public" in refusal(server.http.post(CHAT, json={"messages": user(part)}))["message"]
    assert "not public" in refusal(hearing(server, allowed.url()))["message"]
    assert allowed.connections == 0
    assert hearing(scripted, allowed.url()).json()["usage"]["prompt_tokens_details"]["audio_tokens"] > 0


def test_files_are_read_in_an_allowed_folder_alone(server, scripted, media_folder, tmp_path):
    inside, outside = media_folder / "in side.wav", tmp_path / "outside.wav"
    sibling = media_folder.with_name(f"{media_folder.name}-private") / "a.wav"
    sibling.parent.mkdir()
    for path in (inside, outside, sibling):
        path.write_bytes(WAV)
    (media_folder / "link.wav").symlink_to(outside)
    (media_folder / "door").symlink_to(tmp_path)
    os.mkfifo(media_folder / "pipe")
    assert hearing(server, str(inside)).status_code == hearing(server, inside.as_uri()).status_code == 200

    names = "link.wav", "door/outside.wav", f"../{tmp_path.name}/outside.wav", "pipe", "missing.wav", "", "\0"
    sources = [str(outside), outside.as_uri(), str(sibling), *(f"{media_folder}/{name}" for name in names)]
    responses = [hearing(server, source) for source in sources] + [hearing(scripted, str(inside))]
    [answer] = {refusal(response)["message"].rpartition("): ")[2] for response in responses}
    assert "--allow-media-folder" in answer


def test_a_playlist_opens_nothing(server, media_folder, private):
    (media_folder / "listed.wav").write_bytes(WAV)
    for target in (media_folder / "listed.wav", private.url()):
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
        for playlist in (hls.encode(), f"ffconcat version 1.0\nfile '{target}'\n".encode()):
            refusal(hearing(server, uri(playlist)))
            refusal(hearing(server, uri(playlist), "video"))
            refusal(server.http.post("/v1/audio/transcriptions", files={"file": ("list.m3u8", playlist)}))


def test_small_files_that_decode_to_much_are_refused_in_bounded_memory(server):
    def peak():
        status = (Path("/proc") / str(server.process.pid) / "status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    png = bytearray(media.picture_file(media.picture(8, 8)))
    png[16:24] = struct.pack(">II", 40_000, 40_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    hours = media.audio_file(np.zeros(1000 * 3600 * 2, np.float32), 1000, "flac", "flac")
    before = peak()
    assert "pixels" in refusal(hearing(server, uri(png), "image"))["message"]
    assert "s of sound" in refusal(hearing(server, uri(hours)))["message"]
    assert peak() - before < 200 << 20
