"""Download a corpus from OpenSLR, verify it and unpack it."""

import shutil
import tarfile
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.file_download import http_get

from prob_sparse_conformer.common.checks import require_choice
from prob_sparse_conformer.common.progress import redirect_bars_to_log
from prob_sparse_conformer.models.hub import cap_hugging_face_timeouts
from prob_sparse_conformer.recipes.settings import Source
from prob_sparse_conformer.recipes.workspace import RecipeError
from prob_sparse_conformer.storage.index import compute_checksum


def download_corpus(source: Source, splits: Sequence[str], mirror: str, directory: Path) -> None:
    """Unpack `splits` into `directory / source.folder`, downloading any missing archive."""
    for split in splits:
        require_choice("a split to download", split, source.archives)
    directory.mkdir(parents=True, exist_ok=True)
    for split in splits:
        path, md5 = source.archives[split]["path"], source.archives[split]["md5"]
        archive = directory / Path(path).name
        marker = directory / source.folder / f".unpacked-{archive.name}"
        if not marker.exists():
            _download_archive(f"{mirror.rstrip('/')}/{path}", archive, md5)
            _unpack_archive(archive, directory)
            for speaker in list_speaker_archives(marker.parent):
                _unpack_archive(speaker, speaker.parent)
                speaker.unlink()
            marker.touch()


def list_speaker_archives(corpus: Path) -> list[Path]:
    """AISHELL-1's main archive holds an archive for each speaker."""
    return sorted(corpus.glob("wav/*.tar.gz"))


def unpack_speakers(corpus: Path, destination: Path) -> None:
    """Finish unpacking `corpus` into `destination`, since the user's copy is read-only to us."""
    shutil.copytree(corpus / "transcript", destination / "transcript", dirs_exist_ok=True)
    for speaker in list_speaker_archives(corpus):
        _unpack_archive(speaker, destination / "wav")


def _download_archive(url: str, archive: Path, md5: str) -> None:
    if archive.exists() and compute_checksum(archive, "md5") == md5:
        return
    print(f"  {url}")
    cap_hugging_face_timeouts()
    try:
        with archive.open("ab") as file, redirect_bars_to_log():
            http_get(url, file, resume_size=file.tell())  # it takes any URL, and sends no token
    except Exception as error:  # the client does not wrap its HTTP library's exceptions
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # which means full length
            raise RecipeError(
                f"cannot download {url}: {error}. Run again to resume, "
                "or give --mirror URL or --corpus DIR"
            ) from error
    if (actual := compute_checksum(archive, "md5")) != md5:
        damaged = archive.replace(archive.with_name(f"{archive.name}.damaged"))
        raise RecipeError(
            f"{archive.name} has the MD5 {actual}, not {md5}. It was renamed to {damaged}; "
            "run again to download it from the start"
        )


def _unpack_archive(archive: Path, destination: Path) -> None:
    """The data filter refuses devices, and any name or link that leads out of `destination`."""
    try:
        with tarfile.open(archive) as members:
            members.extractall(destination, filter="data")
    except (tarfile.TarError, EOFError) as error:
        raise RecipeError(f"cannot unpack {archive}: {error}") from error
