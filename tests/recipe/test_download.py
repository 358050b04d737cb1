"""The download stage, against a loopback server."""

import hashlib
import io
import tarfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml
from huggingface_hub import constants, file_download

from modelscope_server import serve_in_thread
from prob_sparse_conformer.audio.kaldi import read_table

PATH = "33/data_aishell.tgz"


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-"))
        server.offsets.append(start)
        start = start if server.has_ranges else 0
        if self.path != f"/{PATH}" or not server.byte_limits:
            return self.send_error(404)
        if start >= len(server.content):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        size = len(server.content)
        self.send_header("Content-Length", str(size - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        self.end_headers()
        self.wfile.write(server.content[start:][: server.byte_limits.pop(0)])

    def log_message(self, *arguments):
        pass


def make_tar(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz", compresslevel=1) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname, data = tarfile.SYMTYPE, data, b""
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


@pytest.fixture
def members(aishell_corpus):
    """What OpenSLR's archive holds: the transcript, and an archive for each speaker."""
    corpus = aishell_corpus
    (transcript,) = corpus.glob("transcript/*")
    members = {str(transcript.relative_to(corpus.parent)): transcript.read_bytes()}
    for speaker in ("train/S0002", "dev/S0724", "test/S0764"):
        clips = sorted((corpus / "wav" / speaker).iterdir())
        inner = make_tar({f"{speaker}/{clip.name}": clip.read_bytes() for clip in clips})
        members[f"data_aishell/wav/{speaker.partition('/')[2]}.tar.gz"] = inner
    return members


@pytest.fixture
def mirror(members, monkeypatch):
    """`byte_limits` are the bytes that each response sends before its connection drops."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 500)  # a partial chunk is discarded
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(file_download.time, "sleep", lambda seconds: None)  # between retries
    with serve_in_thread(HTTPServer, Mirror) as server:
        server.content, server.offsets = make_tar(members), []
        server.has_ranges, server.byte_limits = True, [None] * 3
        yield server


@pytest.fixture
def download(run_recipe, mirror, egs, tmp_path):
    """Run the first two stages of a copy of the recipe that expects the mirror's archive."""

    def run(*arguments, status=0, md5=None):
        conf = yaml.safe_load((egs / "aishell/recipe.yaml").read_text())
        conf["source"]["archives"]["train"]["md5"] = md5 or hashlib.md5(mirror.content).hexdigest()
        conf["configs"] = str(egs / "aishell" / conf["configs"])
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(conf))
        url = f"http://127.0.0.1:{mirror.server_port}"
        return run_recipe(tmp_path, "--mirror", url, "--stop-stage", 2, *arguments, status=status)

    return run


def test_download_runs_once_and_unpacks_speaker_archives(download, mirror, exp):
    download()
    assert len(read_table(exp / "data/test/test/text")) == 4
    assert not list(exp.glob("downloads/data_aishell/wav/*.tar.gz"))
    (exp / "downloads/data_aishell.tgz").unlink()
    download()
    assert mirror.offsets == [0]


def test_partly_unpacked_corpus_loses_no_speaker(members, run_recipe, exp, tmp_path):
    for name, content in members.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with tarfile.open(tmp_path / "data_aishell/wav/S0002.tar.gz") as speaker:
        speaker.extractall(tmp_path / "data_aishell/wav", filter="data")
    run_recipe("aishell", "--corpus", tmp_path, "--stop-stage", 2)
    assert len(read_table(exp / "data/test/test/text")) == 4


def test_download_resumes_after_a_dropped_connection_and_in_a_later_run(download, mirror):
    mirror.byte_limits = [1000, 500]
    assert "Run again to resume" in download(status=1)
    mirror.byte_limits = [None]
    download()
    assert mirror.offsets == [0, 1000, 1500, 1500]


def test_download_restarts_if_the_server_ignores_ranges(download, mirror, exp):
    mirror.has_ranges, mirror.byte_limits = False, [1000, None]
    download()
    assert (exp / "downloads/data_aishell.tgz").read_bytes() == mirror.content


def test_download_uses_an_existing_archive(download, mirror, tmp_path):
    (tmp_path / "data_aishell.tgz").write_bytes(mirror.content)
    download("--downloads", tmp_path)
    assert mirror.offsets == []


def test_download_replaces_a_damaged_archive_of_full_length(download, mirror, tmp_path):
    (tmp_path / "data_aishell.tgz").write_bytes(bytes(len(mirror.content)))
    assert "has the MD5" in download("--downloads", tmp_path, status=1)
    download("--downloads", tmp_path)
    assert mirror.offsets == [len(mirror.content), 0]


def test_download_with_a_wrong_checksum_unpacks_nothing_and_restarts(download, mirror, exp):
    assert "has the MD5" in download(md5="f" * 32, status=1)
    assert [path.name for path in exp.glob("downloads/*")] == ["data_aishell.tgz.damaged"]
    download()
    assert mirror.offsets == [0, 0]


@pytest.mark.parametrize(
    "escape",
    [
        {"../../outside": b"x"},
        {"data_aishell/link": "../../..", "data_aishell/link/outside": b"x"},
        {"data_aishell/wav/S0001.tar.gz": make_tar({"../../../../outside": b"x"})},
    ],
)
def test_unpacking_refuses_members_outside_the_directory(
    escape, download, mirror, members, tmp_path
):
    mirror.content = make_tar(members | escape)
    assert "cannot unpack" in download(status=1)
    assert not list(tmp_path.rglob("outside"))


def test_speaker_archives_are_unpacked_outside_the_users_corpus(run_recipe, members, exp, tmp_path):
    with tarfile.open(fileobj=io.BytesIO(make_tar(members))) as archive:
        archive.extractall(tmp_path / "corpora", filter="data")
    before = sorted((tmp_path / "corpora").rglob("*"))
    run_recipe("aishell", "--corpus", tmp_path / "corpora", "--stop-stage", 2)
    assert len(read_table(exp / "data/valid/text")) == 4
    assert sorted((tmp_path / "corpora").rglob("*")) == before
