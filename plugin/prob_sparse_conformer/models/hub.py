"""Resolve a model's name, which is a path or a hub id, to a local directory or checkpoint."""

import atexit
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from prob_sparse_conformer.common.checks import require_package
from prob_sparse_conformer.common.progress import redirect_bars_to_log
from prob_sparse_conformer.errors import ModelError

HUB_ID = re.compile(  # a revision is a branch, a tag or a commit
    r"(?:(?P<hub>hf|ms):)?(?P<id>(?P<owner>\w[\w.-]*)/\w[\w.-]*(?:@\w[\w.-]*(?:/\w[\w.-]*)*)?)",
    re.ASCII,
)
WEIGHT_SUFFIXES = (".pth", ".pt", ".pb", ".ckpt", ".safetensors", ".onnx")
IGNORED_FILES = ["*.png", "*.jpg", "*.nemo", "*.gguf", "*.py"]
MAX_TIMEOUT_SECONDS = 24 * 3600  # poll() takes 32-bit milliseconds, which overflow at 25 days


class KnownModel(NamedTuple):
    """An NVIDIA model, of which only the files that inference needs are downloaded."""

    summary: str
    frontend_config: str
    revision: str | None = None  # a commit, so that a new upload cannot change anyone's text


DEFAULT_MODEL = "hf:nvidia/parakeet-tdt-0.6b-v3"
KNOWN_MODELS = {
    DEFAULT_MODEL: KnownModel(
        "2.5 GB, 25 languages", "processor_config.json", "541d1f99c6b0c3cd0b11a95167540bb8edefd82b"
    ),
    "hf:nvidia/parakeet-ctc-0.6b": KnownModel("2.4 GB, English", "preprocessor_config.json"),
}
NEMO_ADVICE = (
    "NeMo's .nemo format is not supported. Convert a Parakeet CTC or TDT model with "
    "src/transformers/models/parakeet/convert_nemo_to_hf.py in the transformers repository "
    f"(see docs/convert.md), or use one that is already converted: {', '.join(KNOWN_MODELS)}"
)


def find_model(name: str) -> Path:
    """Return a local path as it is, unpack a `.zip`, or download `owner/name[@revision]`."""
    if (hub_id := resolve_hub_id(name)) is None:
        path = Path(name).expanduser()
        if _is_nemo_model(path):
            raise ModelError(f"cannot load {name}: {NEMO_ADVICE}")
        return _unpack_zip(path) if path.suffix == ".zip" and path.is_file() else path
    hub_id, _, revision = hub_id.partition("@")
    hub, _, repository = hub_id.partition(":")
    if known := KNOWN_MODELS.get(hub_id):
        return _fetch_known_model(repository, known._replace(revision=revision or known.revision))
    fetch = _fetch_from_hugging_face if hub == "hf" else _fetch_from_modelscope
    directory = fetch(repository, revision=revision or None)
    if not (_has_weights(directory) or any(directory.glob("config*"))):
        raise ModelError(f"{name} has no weights in a supported format. {NEMO_ADVICE}")
    return directory


def resolve_hub_id(name: str) -> str | None:
    """Return `hf:owner/name` or `ms:owner/name` with any revision, or None for an existing path."""
    if name and Path(name).expanduser().exists():
        return None
    match = HUB_ID.fullmatch(name)
    if not match or name.endswith((*WEIGHT_SUFFIXES, ".nemo", ".yaml", ".zip")):
        raise ModelError(
            f"there is no model at {name!r}; give a directory, owner/name for ModelScope "
            "or hf:owner/name for Hugging Face"
        )
    hub = match["hub"] or ("hf" if match["owner"] == "espnet" else "ms")  # ESPnet's model zoo
    if not match["hub"] and Path(match["owner"]).is_dir():
        raise ModelError(
            f"there is no model at {name!r}, though {match['owner']} is a local directory; "
            f"for the hub's model, write {hub}:{name}"
        )
    return f"{hub}:{match['id']}"


def cap_hugging_face_timeouts() -> None:
    """The client reads these from the environment, and they override its `timeout` arguments."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)


def _has_weights(directory: Path) -> bool:
    return any(path.suffix in WEIGHT_SUFFIXES for path in directory.rglob("*"))


def _is_nemo_model(path: Path) -> bool:
    """Whether `path` is a `.nemo` archive, an unpacked one, or a directory with no other model."""
    if not path.is_dir():
        return path.suffix == ".nemo"
    is_unpacked = (path / "model_config.yaml").exists() and (path / "model_weights.ckpt").exists()
    return is_unpacked or (any(path.glob("*.nemo")) and not _has_weights(path))


def _unpack_zip(path: Path) -> Path:
    """Unpack into a temporary directory, which is deleted when the process exits."""
    directory = Path(tempfile.mkdtemp(prefix=f"{path.name}-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    try:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(directory)
    except (zipfile.BadZipFile, zlib.error, OSError, RuntimeError) as error:
        raise ModelError(f"cannot unpack {path} into {directory}: {error}") from error
    entries = [entry for entry in directory.iterdir() if entry.name != "__MACOSX"]
    is_wrapped = len(entries) == 1 and entries[0].name != "exp" and entries[0].is_dir()
    return entries[0] if is_wrapped else directory


def _fetch_known_model(hub_id: str, model: KnownModel) -> Path:
    """Make no network request if all the files are in the cache."""
    from huggingface_hub import try_to_load_from_cache

    files = ["config.json", model.frontend_config, "tokenizer.json", "model.safetensors"]
    cached = [try_to_load_from_cache(hub_id, name, revision=model.revision) for name in files]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    print(
        f"Fetching {hub_id} from Hugging Face, once: {model.summary}, by NVIDIA under CC BY 4.0.",
        file=sys.stderr,
    )
    return _fetch_from_hugging_face(hub_id, allow_patterns=files, revision=model.revision)


def _fetch_from_hugging_face(hub_id: str, **options: Any) -> Path:
    from huggingface_hub import snapshot_download

    cap_hugging_face_timeouts()
    try:
        with redirect_bars_to_log():
            return Path(str(snapshot_download(hub_id, ignore_patterns=IGNORED_FILES, **options)))
    except Exception as error:  # the client does not wrap its HTTP library's exceptions
        raise ModelError(f"cannot fetch {hub_id} from Hugging Face: {error}") from error


def _fetch_from_modelscope(hub_id: str, revision: str | None) -> Path:
    require_package("modelscope", "funasr", f"{hub_id} is not a directory, and fetching it")
    from modelscope.hub.snapshot_download import snapshot_download

    try:
        with redirect_bars_to_log():
            return Path(snapshot_download(hub_id, revision=revision, ignore_patterns=IGNORED_FILES))
    except Exception as error:
        # Offline, this client reads its cache only on request, and returns it even if incomplete.
        # A cache from ModelScope 1.37 or earlier is returned for any revision, since its path
        # records none. After a partly failed download, a cache may also mix two revisions.
        with suppress(Exception):
            cached = Path(snapshot_download(hub_id, revision=revision, local_files_only=True))
            is_requested = revision is None or cached.match(f"snapshots/{revision}")
            if is_requested and _has_weights(cached) and not getattr(error, "failed_files", None):
                return cached
        name = f"{hub_id}@{revision}" if revision else hub_id
        raise ModelError(
            f"{name} is not a local directory, and cannot be fetched from ModelScope: {error}\n"
            f"For a model on Hugging Face, write hf:{name}"
        ) from error
