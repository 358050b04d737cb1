"""The paper's experiments and ours: what each trains, and with which options it decodes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from prob_sparse_conformer.attention.options import OPTION_NAMES, PRESETS, SparseOptions
from prob_sparse_conformer.common.checks import require, require_known

Changes = Mapping[str, Any]  # values of sparse options, by name

TRAINED_OPTIONS = {  # by experiment
    "B1": PRESETS["exact"],
    **dict.fromkeys(("E0", "E1", "taught"), PRESETS["paper"]),
    "E2": replace(PRESETS["paper"], selection="random"),
    **dict.fromkeys(("default", "default-taught"), PRESETS["default"]),
}
TAUGHT = ("taught", "default-taught")
SWEEPS = {"rate-sweep": "sparse_rate", "share-sweep": "share_layers"}
EXPERIMENTS = ("B0", "B1", "E0", "E1", "E2", "default", "default-untuned", *TAUGHT, *SWEEPS)
FINE_TUNED = {"paper": "E1", "default": "default", "exact": "B1"}  # by preset
SWEEP_WEIGHTS = ("tuned", "dense", "retrained")
INFERENCE_OPTIONS = ("dense_below", "precision")  # changing one needs no new training


@dataclass(frozen=True)
class Training:
    name: str
    options: SparseOptions
    from_dense: bool  # or else from scratch
    taught: bool = False  # distilled from the dense model, with no transcripts


@dataclass(frozen=True)
class System:
    """A row of the results: a training's weights, and the options to decode them with."""

    name: str
    training: Training
    options: SparseOptions
    swept_option: str | None = field(default=None, compare=False)


DENSE = Training("B0", PRESETS["exact"], from_dense=False)
DENSE_SYSTEM = System(DENSE.name, DENSE, DENSE.options)


def choose_systems(
    experiments: Iterable[str],
    preset: str,
    changes: Changes,
    sweeps: Mapping[str, Sequence[Any]],
    sweep_weights: str,
) -> list[System]:
    """`changes` apply to every sparse system. `preset` is the base of the sweeps."""
    require_known(changes, OPTION_NAMES)
    replace(PRESETS[preset], **changes)  # an invalid value is an error even if no system uses it
    systems = []
    for name in experiments:
        if option := SWEEPS.get(name):
            require(f"sweeps.{option}", sweeps[option], isinstance(sweeps[option], list), "a list")
            for value in sweeps[option]:
                point = _make_sweep_point(preset, changes, {option: value}, sweep_weights)
                systems.append(replace(point, swept_option=option))
        elif name == "default-untuned":
            systems.append(_make_untuned("default", changes))
        else:
            own_changes = {} if name == "B1" else changes
            systems.append(DENSE_SYSTEM if name == "B0" else _make_trained(name, own_changes))
    return systems


def list_trainings(systems: Sequence[System]) -> list[Training]:
    """Return the distinct trainings of `systems`, after B0's if any is fine-tuned from it."""
    trainings = [system.training for system in systems]
    base = [DENSE] if any(training.from_dense for training in trainings) else []
    return list(dict.fromkeys(base + trainings))


def _make_sweep_point(preset: str, changes: Changes, point: Changes, weights: str) -> System:
    if weights == "dense":
        return _make_untuned(preset, {**changes, **point})
    if weights == "tuned":
        return _change_decoding(_make_trained(FINE_TUNED[preset], changes), point)
    return _make_trained(FINE_TUNED[preset], {**changes, **point})


def _make_untuned(preset: str, changes: Changes) -> System:
    return _change_decoding(System(f"B0@{preset}", DENSE, PRESETS[preset]), changes)


def _make_trained(experiment: str, changes: Changes) -> System:
    trained = {option: changes[option] for option in changes if option not in INFERENCE_OPTIONS}
    name = experiment + _format_suffix("+", TRAINED_OPTIONS[experiment], trained)
    options = replace(TRAINED_OPTIONS[experiment], **trained)
    # With dense_below at 0, validation also uses the attention that is being trained.
    training_options = replace(options, dense_below=0)
    training = Training(name, training_options, experiment != "E0", experiment in TAUGHT)
    return _change_decoding(System(name, training, options), changes)


def _change_decoding(system: System, changes: Changes) -> System:
    name = system.name + _format_suffix("@", system.options, changes)
    return System(name, system.training, replace(system.options, **changes))


def _format_suffix(mark: str, options: SparseOptions, changes: Changes) -> str:
    """List the `changes` that differ from `options`, sorted so that equal systems share a name."""
    changed = [name for name in sorted(changes) if changes[name] != getattr(options, name)]
    return "".join(f"{mark}{name}={changes[name]}".replace("None", "null") for name in changed)
