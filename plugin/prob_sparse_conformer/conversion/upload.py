"""Send a release to ModelScope with its own client. The token is never shown or stored."""

import io
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

from modelscope_hub import HubApi, errors
from modelscope_hub.config import HubConfig
from modelscope_hub.constants import License, Visibility

from prob_sparse_conformer.conversion.publish import Release
from prob_sparse_conformer.errors import ModelError, ProbSparseError
from prob_sparse_conformer.storage.index import MANIFEST
from prob_sparse_conformer.storage.records import read_mapping

LOGIN_ADVICE = "set MODELSCOPE_API_TOKEN, or run `modelscope login`"
RETRY_ADVICE = "Run the same command again to complete the upload."


class UploadError(ProbSparseError):
    """ModelScope cannot be reached, or refuses the upload."""


def find_account() -> HubConfig:
    """Read the token and the endpoint from the environment or ModelScope's login."""
    account = HubConfig()
    account.token = token = (account.token or "").strip()
    if not token:
        raise UploadError(f"there is no ModelScope token: {LOGIN_ADVICE}")
    if not (token.isascii() and token.isprintable()):
        raise UploadError(f"the ModelScope token has invalid characters: {LOGIN_ADVICE}")
    return account


def upload_release(release: Release, account: HubConfig, is_public: bool = False) -> str:
    """Return the URL of the model's page."""
    api, hub_id, (weights, *rest) = HubApi(account), release.hub_id, release.files
    with _translate_errors(hub_id, str(account.token)), tempfile.TemporaryDirectory() as staging:
        _open_repository(api, release, is_public)
        # The weights go first, in their own commit: if that fails, an existing model is intact.
        api.upload_file(hub_id, "model", weights, weights.name, commit_message="Upload the weights")
        # Before the new index arrives, so that a rerun still finds the files in the old one.
        if stale := _list_published_files(api, hub_id) - {file.name for file in release.files}:
            api.delete_files(hub_id, "model", sorted(stale))
        for file in rest:
            shutil.copyfile(file, Path(staging, file.name))
        Path(staging, "README.md").write_text(release.card, encoding="utf-8")
        api.upload_folder(
            hub_id, "model", staging, commit_message="Upload the model", disable_tqdm=True
        )
    return f"{account.endpoint}/models/{hub_id}"


def _open_repository(api: HubApi, release: Release, is_public: bool) -> None:
    """By default, the client would create it public and under the Apache licence."""
    expected = Visibility.PUBLIC if is_public else Visibility.PRIVATE
    try:
        actual = api.get_repo(release.hub_id, "model").visibility
    except errors.NotExistError:
        license = release.license or License.OTHER.value
        api.create_repo(release.hub_id, "model", visibility=expected, license=license)
        return
    if actual != expected:
        advice = "leave out --public" if is_public else "pass --public"
        raise UploadError(
            f"nothing was uploaded: {release.hub_id} exists and is not {expected.name.lower()}; "
            f"{advice}, or change that in its settings on ModelScope"
        )


def _list_published_files(api: HubApi, hub_id: str) -> set[str]:
    """Return the repository's files that the manifest of an earlier `publish` lists."""
    existing = {file.path for file in api.list_repo_files(hub_id, "model", recursive=False)}
    if MANIFEST not in existing:
        return set()
    with tempfile.TemporaryDirectory() as scratch, suppress(ModelError, KeyError, TypeError):
        index = api.download_file(hub_id, "model", MANIFEST, local_dir=scratch)
        return existing.intersection(read_mapping(index)["files"])
    return set()  # a damaged index names nothing


@contextmanager
def _translate_errors(hub_id: str, token: str) -> Iterator[None]:
    """The client's own log and errors quote the server, which may quote the token."""
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()):
            yield
    except errors.AuthenticationError:
        raise UploadError(
            f"ModelScope refused the token, which may have expired: {LOGIN_ADVICE}"
        ) from None
    except errors.PermissionDeniedError:
        raise UploadError(
            f"this token has no right to write to {hub_id}; check the owner's name, "
            "and that the token may write"
        ) from None
    except (errors.HubError, OSError, RuntimeError) as error:
        reason = str(error).replace(token, "***").partition("\n")[0]
        is_network = isinstance(error, errors.NetworkError)
        summary = "the connection to ModelScope failed" if is_network else "the upload stopped"
        raise UploadError(f"{summary} ({reason}). {RETRY_ADVICE}") from None
    finally:
        logging.disable(logging.NOTSET)
