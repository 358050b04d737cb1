"""ModelScope's real client against a loopback server."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import yaml
from modelscope_hub import _upload
from modelscope_hub.config import HubConfig
from requests.cookies import cookiejar_from_dict

from converted_cases import auto_model, generated_texts
from funasr_cases import HYBRID, save_model
from modelscope_server import PRIVATE, PUBLIC, TOKEN, serve_modelscope
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.conversion.convert import convert_model
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models.hub import find_model
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.storage.index import read_manifest
from speech import SAMPLE, say, texts_of

# A FunASR user has neither ESPnet nor transformers.
FUNASR_PROGRAM = """
import sys
sys.modules.update(espnet2=None, transformers=None)
from funasr import AutoModel
model = AutoModel(model="owner/name", disable_update=True, ncpu=1)
print(model.generate(input=sys.argv[1])[0]["text"])
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_modelscope(monkeypatch, tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    source, directory = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("tiny_model")
    save_model(source, HYBRID)
    (source / "README.md").write_text("---\nlicense: cc-by-4.0\n---\n")
    convert_model(str(source), directory, "funasr")
    return directory


@pytest.fixture
def directory(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def publish(hub, directory, capfd, caplog):
    def run(*arguments, name="owner/name", directory=directory):
        status = main(["publish", str(directory), name, *map(str, arguments)])
        out, err = capfd.readouterr()
        assert "ms-token" not in out + err + caplog.text
        return status, err if status else out

    return run


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.slow
def test_published_model_transcribes_in_funasr_without_a_token(hub, publish, converted):
    directory = converted("transducer-latest")
    assert publish("--public", directory=directory)[0] == 0
    model = hub.models["owner/name"]
    assert (model["Visibility"], model["License"]) == (PUBLIC, "Other")

    speech = str(SAMPLE)
    environment = {k: v for k, v in os.environ.items() if k != "MODELSCOPE_API_TOKEN"}
    process = subprocess.run(
        [sys.executable, "-c", FUNASR_PROGRAM, speech],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-4000:]
    [expected] = generated_texts(auto_model(directory), speech)
    assert len(expected) > 20 and process.stdout.splitlines()[-1] == expected


def test_publish_uploads_only_the_models_files_privately(hub, publish, directory, tmp_path):
    expected = read_files(directory)
    (directory / "my notes.txt").write_text("private")
    assert publish() == (0, f"Published as a private model: {hub.address}/models/owner/name\n")
    model = hub.models["owner/name"]
    assert (model["Visibility"], model["License"]) == (PRIVATE, "cc-by-4.0")
    assert b'AutoModel(model="owner/name")' in model["files"].pop("README.md")
    assert model["files"] == expected
    assert read_files(directory).keys() == {*expected, "my notes.txt"}
    assert not any(TOKEN.encode() in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_dry_run_prints_the_card_and_needs_no_token(hub, publish, directory, monkeypatch):
    monkeypatch.delenv("MODELSCOPE_API_TOKEN")
    (directory / "results.csv").write_text('\ufeffsetting,wer\r\n\r\n"a|b",3.5\r\n', newline="")
    status, out = publish("--dry-run", "--credit", "<b>A. N.</b>\n# [x](y)", "--license", "a: b")
    assert status == 0 and hub.requests == []
    listing, header, card = out.split("---\n", 2)
    assert "model.pt" in listing and "results.csv" not in listing
    assert yaml.safe_load(header)["license"] == "a: b"
    assert "whose licence is cc-by-4.0" in card and "| max\\_context | 256 |" in card
    assert "| setting | wer |\n| --- | --- |\n| a\\|b | 3.5 |" in card
    assert r"\<b\>A. N.\</b\> \# \[x\](y)" in card


def test_publish_reads_the_token_of_modelscope_login(hub, publish, monkeypatch):
    monkeypatch.delenv("MODELSCOPE_API_TOKEN")
    status, message = publish()
    assert status == 1 and "there is no ModelScope token" in message and hub.requests == []
    HubConfig().save_cookies(cookiejar_from_dict({"m_session_id": TOKEN}))
    assert publish()[0] == 0


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        ("ms-token-that-expired", "owner/name", "refused the token"),
        ("ms-token\nin two lines", "owner/name", "invalid characters"),
        (f"{TOKEN}\r\n", "other/name", "no right to write to other/name"),
        (TOKEN, "name", "is not OWNER/NAME"),
    ],
)
def test_publish_reports_an_invalid_token_or_name(hub, publish, monkeypatch, token, name, message):
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", token)
    status, error = publish(name=name)
    assert status == 1 and message in error and hub.models == {}


@pytest.mark.parametrize("dropped", ["PUT /blobs", "POST .*/commit"])
def test_publish_completes_an_interrupted_upload(hub, publish, directory, monkeypatch, dropped):
    monkeypatch.setattr(_upload.time, "sleep", lambda seconds: None)  # between the retries
    hub.drop_pattern = dropped
    status, message = publish()
    assert status == 1 and "connection to ModelScope failed" in message and "again" in message
    assert hub.models["owner/name"]["files"] == {}
    hub.drop_pattern = None
    assert publish()[0] == 0
    assert hub.models["owner/name"]["files"].items() > read_files(directory).items()


def test_publish_to_a_public_repository_requires_the_flag(hub, publish):
    hub.models["owner/name"] = {"Visibility": PUBLIC, "files": {}}
    status, message = publish()
    assert status == 1 and "is not private; pass --public" in message
    assert hub.blobs == hub.models["owner/name"]["files"] == {}


def test_publish_refuses_a_broken_model(hub, publish, directory):
    weights = torch.load(directory / "model.pt")
    weights["ctc.ctc_lo.bias"][0] = torch.nan
    torch.save(weights, directory / "model.pt")
    assert "NaN or infinity in ctc.ctc_lo.bias" in publish()[1]
    (directory / "model.pt").write_bytes(b"cut short")
    assert "model.pt" in publish()[1]
    (directory / "prob_sparse.json").unlink()
    assert "prob-sparse convert" in publish()[1]
    assert hub.requests == []


@pytest.mark.parametrize("name", ["LICENSE", "results.csv"])
def test_publish_refuses_a_link_to_an_outside_file(hub, publish, directory, tmp_path, name):
    (tmp_path / "private").write_text("my,secret\n1,2\n")
    (directory / name).symlink_to(tmp_path / "private")
    manifest = read_manifest(directory)
    replace(manifest, files=[*manifest.files, *{name} - {"results.csv"}]).write(directory)
    status, message = publish()
    assert status == 1 and f"{name} links to a file outside" in message and hub.requests == []


def test_republishing_deletes_the_previous_models_files(hub, publish, tmp_path):
    assert publish()[0] == 0
    files = hub.models["owner/name"]["files"]
    files["added on the site.txt"] = b"theirs"
    cache = find_model("owner/name")

    (source := tmp_path / "source").mkdir()
    save_model(source, HYBRID)
    (source / "am.mvn").unlink()
    convert_model(str(source), second := tmp_path / "second", "funasr")
    assert publish(directory=second)[0] == 0
    assert files.keys() == {*read_files(second), "README.md", "added on the site.txt"}

    speech = say()[0]
    expected = texts_of(load_model(str(second)).recognizer(), [speech])
    assert texts_of(load_model("owner/name").recognizer(), [speech]) == expected
    assert generated_texts(auto_model(cache), speech) == expected
    assert (cache / "am.mvn").exists()  # the client's cache keeps it, and nothing reads it


def test_failed_download_reports_its_cause(hub, publish):
    assert publish()[0] == 0
    hub.forbidden_file = "model.pt"
    with pytest.raises(ModelError, match=r"(?s)cannot be fetched from ModelScope.*model\.pt.*403"):
        load_model("owner/name")
    del hub.models["owner/name"]  # what did arrive is no model to fall back on
    with pytest.raises(ModelError, match=r"(?s)cannot be fetched from ModelScope.*not found"):
        load_model("owner/name")
