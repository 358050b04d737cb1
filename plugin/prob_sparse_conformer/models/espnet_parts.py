"""The parts and searches that ESPnet itself builds for us, from its ASR task's own tables.

Importing that task takes seconds, so it happens only for a model or an option that needs it.
"""

import inspect
import io
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from prob_sparse_conformer.common.checks import require, require_count, require_known
from prob_sparse_conformer.decoding.attention import run_joint_search
from prob_sparse_conformer.decoding.beam import BeamSearch
from prob_sparse_conformer.decoding.options import DecodingOptions
from prob_sparse_conformer.errors import ModelError, OptionError, ProbSparseError
from prob_sparse_conformer.features.log_mel import parse_rate
from prob_sparse_conformer.models.directory import ModelDirectory
from prob_sparse_conformer.models.model import Model, create_transducer_search
from prob_sparse_conformer.models.weights import fill_network, read_weights
from prob_sparse_conformer.storage.records import read_mapping, write_yaml

BIG_BLANKS = "transducer_multi_blank_durations"
# With these a config could have a library unpickle or import a file of its author's choice.
UNSAFE_SETTINGS = (
    "path_or_url",
    "extra_conf",
    "trust_remote_code",
    "overriding_architecture_config",
)
# The options of `Speech2Text` that choose how it searches, and those that never change the text.
SEARCH_OPTIONS = (
    *("beam_size", "ctc_weight", "penalty", "maxlenratio", "minlenratio", "normalize_length"),
    *("transducer_conf", "time_sync", "ctc_window_margin", "lm_weight", "lm_train_config"),
    *("lm_file", "ngram_weight", "ngram_file", "ngram_scorer"),
)
IGNORED_OPTIONS = ("batch_size", "nbest", "num_workers")


@contextmanager
def _guard_build(directory: ModelDirectory, setting: str) -> Iterator[None]:
    """Keep ESPnet quiet and foreign code out, and say which `setting` a failure belongs to."""
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(io.StringIO()))
        if find_spec("transformers"):  # or it would offer to run the code of a model that has some
            stack.enter_context(patch("transformers.dynamic_module_utils.TIME_OUT_REMOTE_CODE", 0))
        try:
            yield
        except ProbSparseError:
            raise
        except ModuleNotFoundError as error:
            raise directory.make_package_error(setting, error) from error
        except Exception as error:  # a part refuses a setting, or a download fails
            raise directory.make_error(f"ESPnet cannot build {setting}: {error}") from error


def _sanitize_conf(directory: ModelDirectory, conf: Any) -> Any:
    """A copy of `conf` that downloads into the libraries' own caches, never a model's directory."""
    if isinstance(conf, list):
        return [_sanitize_conf(directory, item) for item in conf]
    if not isinstance(conf, Mapping):
        return conf
    for name in UNSAFE_SETTINGS:
        if conf.get(name):
            raise directory.make_error(
                f"{name} could make a library run code that the model's author chose. "
                "If you trust this model, run it with ESPnet's Speech2Text"
            )
    return {name: _sanitize_conf(directory, conf[name]) for name in conf if name != "download_dir"}


def build_part(
    directory: ModelDirectory, part: str, default: str | None = None, **given: Any
) -> Any:
    """The `frontend`, `preencoder` or `postencoder` that the config names, in eval mode."""
    name = directory.config.get(part, default)
    conf = _sanitize_conf(directory, directory.get_section(f"{part}_conf"))
    if "fs" in conf:  # recipes save "16k", which not every frontend takes
        conf["fs"] = parse_rate(conf["fs"])
    with _guard_build(directory, f"`{part}: {name}`"):
        from espnet2.tasks import asr

        return getattr(asr, f"{part}_choices").get_class(name)(**given, **conf).eval()


def build_rare_joiner(directory: ModelDirectory) -> Callable[[list[str]], str]:
    """For the tokens of Whisper or of a Hugging Face model."""
    kind = directory.config["token_type"]
    with _guard_build(directory, f"`token_type: {kind}`"):
        from espnet2.text.build_tokenizer import build_tokenizer

        return build_tokenizer(kind, directory.config.get("bpemodel")).tokens2text


@dataclass
class BeamSearchFactory:
    """Creates our search where it gives ESPnet's hypotheses, and otherwise ESPnet's own."""

    width: int  # of the encoder's output
    create_joint_search: Callable[[DecodingOptions], BeamSearch] | None = None
    last_built: tuple[dict[str, Any], Any] | None = None  # a `Speech2Text` takes seconds to build

    def __call__(self, model: Model, options: DecodingOptions) -> BeamSearch:
        if self.create_joint_search and not options.toolkit_options:
            return self.create_joint_search(options)
        settings = _get_search_settings(model, options)
        if model.transducer and settings.keys() == {"beam_size"} and settings["beam_size"] > 1:
            return create_transducer_search(model, replace(options, **settings))
        settings = {"ctc_weight": options.ctc_weight, "nbest": options.nbest} | settings
        if (built := self.last_built) is None or built[0] != settings:
            self.last_built = built = settings, _build_speech2text(model, settings, self.width)
        speech2text = built[1]
        if options.score_hook is not None:
            from prob_sparse_conformer.models.espnet_searches import copy_with_hook

            transducer = model.get_head("transducer") if model.transducer else None
            speech2text = copy_with_hook(speech2text, transducer, options.score_hook)
        return partial(_run_search, speech2text)


def _run_search(speech2text: Any, encoded: Tensor) -> list[Any]:
    with speech2text.lock:  # ESPnet's scorers keep an utterance's state in themselves
        return [result[3] for result in speech2text._decode_single_sample(encoded)]


def _build_speech2text(model: Model, settings: Mapping[str, Any], width: int) -> Any:
    """A `Speech2Text` that has the model's heads, for its search.

    We load the weights ourselves, since ESPnet ignores missing ones and may unpickle anything.
    """
    directory, options = model.directory, dict(settings)
    lm_file = options.pop("lm_file", None)
    setting = f"the search of `decoder: {directory.config.get('decoder')}`"
    with _guard_build(directory, setting), tempfile.TemporaryDirectory() as temporary_directory:
        if directory.config.get("decoder") == "s4":
            import_module("opt_einsum")  # without it, ESPnet fails later and names no package
        from espnet2.bin.asr_inference import Speech2Text

        write_yaml(
            _build_heads_config(model, width), path := Path(temporary_directory, "config.yaml")
        )
        if "ctc_window_margin" in inspect.signature(Speech2Text.__init__).parameters:
            options.setdefault("ctc_window_margin", 0)  # our scorer is exact, and still faster
        device = next(model.encoder.parameters()).device
        stock = Speech2Text(path, device=str(device), **options)

    parts = {
        name: getattr(stock.asr_model, name, None) for name in ("ctc", "decoder", "joint_network")
    }
    network = nn.ModuleDict({name: part for name, part in parts.items() if part is not None})
    fill_network(network, model.head_weights, directory.weights_path)
    joint, transducer = stock.beam_search, stock.beam_search_transducer
    if lm_file and (lm := transducer.lm if transducer else joint.scorers.get("lm")) is not None:
        fill_network(nn.ModuleDict({"lm": lm}), read_weights(Path(lm_file)), lm_file)
        network["lm"] = lm
    network.to(device).eval().requires_grad_(False)
    if type(joint).__name__ == "BatchBeamSearch":
        joint.forward = partial(run_joint_search, joint)
    stock.lock = threading.Lock()
    return stock


def _get_search_settings(model: Model, decoding: DecodingOptions) -> dict[str, Any]:
    given = decoding.toolkit_options
    require_known(given, (*SEARCH_OPTIONS, *IGNORED_OPTIONS))
    conf = model.directory.get_section("model_conf")
    options: dict[str, Any] = {"beam_size": decoding.beam_size}
    if conf.get(BIG_BLANKS):
        options |= {"transducer_conf": {"search_type": "mbg"}}  # the one search that knows them
    options |= {name: given[name] for name in SEARCH_OPTIONS if given.get(name) is not None}
    require_count("beam_size", options["beam_size"], minimum=1)
    trained = conf.get("ctc_weight", 0.5) if model.directory.config.get("decoder") else 1
    if trained in (0, 1) and model.directory.config.get("decoder") != "transducer":
        weight = options.setdefault("ctc_weight", trained)
        require("ctc_weight", weight, weight == trained, f"{trained}, as this model has one head")
    if ("lm_file" in options) != ("lm_train_config" in options):
        raise OptionError("a language model needs both lm_train_config and lm_file")
    if path := options.get("lm_train_config"):
        stored = read_mapping(Path(path))
        if stored.get("token_list") != list(model.vocabulary.pieces):
            raise ModelError(
                f"{path} has other tokens than the model, so its scores would be wrong"
            )
    return options


def _build_heads_config(model: Model, width: int) -> dict[str, Any]:
    """A model with the same heads. ESPnet insists on an encoder, so it gets a stub."""
    directory = model.directory
    prefixes = ("ctc_weight", "sym_", "transducer_", "lang_token_id")
    model_conf = {
        k: v for k, v in directory.get_section("model_conf").items() if k.startswith(prefixes)
    }
    config = {
        **dict.fromkeys(("specaug", "normalize", "init", "token_type", "bpemodel")),
        **{
            f"{k}_conf": _sanitize_conf(directory, directory.get_section(f"{k}_conf"))
            for k in ("decoder", "joint_net")
        },
        "token_list": list(model.vocabulary.pieces),
        "input_size": 1,
        "encoder": "rnn",
        "encoder_conf": {"num_layers": 1, "hidden_size": 1, "output_size": width},
        "decoder": directory.config.get("decoder"),
        "ctc_conf": {},
        "model_conf": model_conf | {"report_cer": False, "report_wer": False},
    }
    if "whisper" in str(directory.config.get("token_type")):  # its search starts from a prompt
        config |= {name: directory.config[name] for name in ("token_type", "bpemodel")}
        config["preprocessor_conf"] = directory.get_section("preprocessor_conf")
    return config
