"""Read a checkpoint and check it against the model. The toolkits leave missing weights random."""

import os
import pickle
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from prob_sparse_conformer.common.memory import release_file_pages
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.modeling.checkpoint import to_current_key

MAX_KEYS_SHOWN = 8
DEEPSPEED_WEIGHTS = "mp_rank_00_model_states.pt"  # in EXPERIMENT/checkpoint_EPOCH/EPOCH/
# Where the toolkits' trainers, DeepSpeed and Lightning keep the weights in a checkpoint.
WEIGHT_SECTIONS = ("module", "state_dict", "model_state_dict", "model")
# What DistributedDataParallel, Lightning and torch.compile add to a key.
WRAPPER_PREFIXES = re.compile(r"^((module|model|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
# ESPnet saves a LoRA layer with these already merged into its weight, and never merges them again.
LORA_FACTORS = (".lora_A", ".lora_B")
# Hugging Face's cache names a file by the hash of its content, so it never rewrites one.
CACHED_BLOB = re.compile(r"/blobs/[0-9a-f]{64}$")
# Sinusoid tables, which old releases saved, and BatchNorm's step count, which they did not.
NOT_WEIGHTS = (".pe", ".num_batches_tracked")
# s3prl fills this part of a frontend itself, and its keys vary from release to release.
PRETRAINED = ".upstream.upstream."
# ESPnet built this layer with no bias from August 2022 to June 2023. The config does not say.
OPTIONAL_BIAS = "joint_network.lin_dec.bias"


def read_checkpoint(path: str | Path, file: BinaryIO | None = None) -> Mapping[str, Tensor]:
    """Read the weights at `path`, or in `file` if it was fetched from there. No code is run."""
    try:
        if Path(path).suffix == ".safetensors":
            return _map_safetensors(Path(path))
        if file is None and not Path(path).stat().st_size:
            raise EOFError("it is empty")  # which newer PyTorch takes for a forbidden pickle
        with torch.serialization.safe_globals([timedelta]):  # in ESPnet's training statistics
            content = torch.load(file or path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is not a checkpoint of plain tensors, and loading anything else could run code"
        ) from error
    except (SafetensorError, RuntimeError, OSError, EOFError, LookupError) as error:
        raise ModelError(f"{path} is damaged or is not a checkpoint: {error}") from error
    if not isinstance(content, Mapping):
        raise ModelError(f"{path} holds no named weights")
    return get_weights_section(content)


def _map_safetensors(path: Path) -> dict[str, Tensor]:
    """Memory-map the weights, from a file that cannot change while they are in use.

    Mapped pages can be released once a layer is packed, and read again if it is repacked. But they
    follow their file, so this maps an unnamed temporary copy. Windows locks a mapped file.
    """
    if os.name == "nt" or CACHED_BLOB.search(str(path.resolve())):
        return load_file(path)
    try:
        with tempfile.TemporaryFile() as snapshot:
            return load_file(shutil.copyfile(path, f"/dev/fd/{snapshot.fileno()}"))
    except OSError:  # the temporary directory is full or read-only
        return {key: weight.clone() for key, weight in load_file(path).items()}


def get_weights_section(checkpoint: Mapping[str, Any]) -> Mapping[str, Tensor]:
    for section in WEIGHT_SECTIONS:
        checkpoint = checkpoint.get(section, checkpoint)
    return checkpoint


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a checkpoint under the keys of the plain model, with no wrapper or adapter."""
    return {
        WRAPPER_PREFIXES.sub("", key): weight
        for key, weight in read_checkpoint(path).items()
        if not key.endswith(LORA_FACTORS)
    }


def load_weights(network: nn.Module, path: Path) -> None:
    fill_network(network, read_weights(path), path)


def fill_network(network: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Fill every part of `network`, in float32. The weights of parts that it lacks are ignored."""
    prefixes = tuple(f"{name}." for name, _ in network.named_children())

    def keep_matches(_: nn.Module, state: dict[str, Tensor], *__: object) -> None:
        matches = match_weights(network, state, source, prefixes)
        state.clear()
        state.update({k: x.float() if x.is_floating_point() else x for k, x in matches.items()})

    # As a hook, the check runs after any hook with which the network renames a foreign checkpoint.
    with network.register_load_state_dict_pre_hook(keep_matches):
        # Assigning, not copying, keeps a safetensors file mapped.
        network.load_state_dict(weights, strict=False, assign=True)


def match_weights(
    model: nn.Module,
    weights: Mapping[str, Tensor],
    source: object,
    prefixes: tuple[str, ...],
    is_requested: Callable[[str], bool] = lambda key: True,
    advice: str = "",
) -> dict[str, Tensor]:
    """Return the tensors of `weights` that fit `model`, under the model's own keys.

    Args:
        source: where the weights came from, for the message.
        prefixes: of the keys that must match exactly. Under these, a key that is missing,
            unexpected or of another shape is a ModelError, as is NaN in any returned tensor.
        is_requested: false for the keys that the user chose to leave out.
        advice: a sentence that ends the message when the keys do not match.
    """
    state, weights = model.state_dict(), dict(weights)
    for key in state:
        if key.endswith(OPTIONAL_BIAS) and key.removesuffix("bias") + "weight" in weights:
            weights.setdefault(key, torch.zeros(state[key].shape))
    excluded = {to_current_key(key) for key in (*state, *weights) if not is_requested(key)}
    model_keys, saved_keys = (
        {to_current_key(key): key for key in all_keys if to_current_key(key) not in excluded}
        for all_keys in (state, weights)
    )

    matches, missing, unexpected, reshaped = {}, [], [], []
    for name in model_keys | saved_keys:
        is_checked = name.startswith(prefixes) and not name.endswith(NOT_WEIGHTS)
        is_checked = is_checked and PRETRAINED not in name
        if name not in saved_keys:
            missing += [model_keys[name]] if is_checked else []
        elif name not in model_keys:
            unexpected += [saved_keys[name]] if is_checked else []
        elif (value := weights[saved_keys[name]]).shape == (shape := state[model_keys[name]].shape):
            matches[model_keys[name]] = value
        elif is_checked:
            reshaped.append(f"{saved_keys[name]} is {list(value.shape)}, not {list(shape)}")
    errors = {"missing keys": missing, "unexpected keys": unexpected, "wrong shapes": reshaped}
    if summary := "; ".join(
        f"{kind} {_format_keys(keys)}" for kind, keys in errors.items() if keys
    ):
        raise ModelError(f"{source} does not fit its config: {summary}\n{advice}".rstrip())
    if damaged := [key for key in matches if _is_damaged(matches[key], key.startswith(prefixes))]:
        raise ModelError(f"{source} is damaged: it has NaN or infinity in {_format_keys(damaged)}")
    return matches


def _is_damaged(value: Tensor, must_be_finite: bool) -> bool:
    """Whether `value` holds NaN. Infinity is allowed in foreign parts, whose masks may hold it."""
    total = value.sum()  # one pass with no copy, so a large mapped file is checked quickly
    release_file_pages(value)
    if total.isfinite():
        return False
    return not value.isfinite().all() if must_be_finite else bool(value.isnan().any())


def _format_keys(keys: list[str]) -> str:
    rest = f" and {len(keys) - MAX_KEYS_SHOWN} more" if len(keys) > MAX_KEYS_SHOWN else ""
    return ", ".join(keys[:MAX_KEYS_SHOWN]) + rest
