"""Find the files of an ESPnet directory, and build the model that its config describes.

`ASRTask.build_model` would import every architecture that ESPnet has, which takes longer than
most transcriptions. So this imports ESPnet's parts one by one, each only when the config names it.
What is rare is left to `espnet_parts`.
"""

import io
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

from torch import nn

from prob_sparse_conformer.common.checks import require_choice, require_count
from prob_sparse_conformer.decoding.attention import create_joint_search
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.features.log_mel import EspnetLogMel, parse_rate
from prob_sparse_conformer.features.normalization import GlobalMVN, UtteranceMVN
from prob_sparse_conformer.features.pipeline import NETWORK_SECONDS, Features, measure_hop
from prob_sparse_conformer.models.directory import (
    Index,
    ModelDirectory,
    find_first_match,
    get_config_section,
)
from prob_sparse_conformer.models.espnet_parts import (
    BIG_BLANKS,
    BeamSearchFactory,
    build_part,
    build_rare_joiner,
)
from prob_sparse_conformer.models.model import Model, create_model
from prob_sparse_conformer.models.weights import DEEPSPEED_WEIGHTS
from prob_sparse_conformer.standalone.vocabulary import Vocabulary
from prob_sparse_conformer.storage.records import read_mapping

INDEX = "meta.yaml"
# The best first: the usual names, then what the trainers of ESPnet 2 and espnet3 leave behind.
WEIGHTS = (
    *("model.safetensors", "model.pth", "valid.acc.ave.pth", "valid.*.ave.pth"),
    *("valid.acc.ave_*best.pth", "valid.*.ave_*.pth", "valid.*.best.pth", "*.pth"),
    *("last.ckpt", "*.ckpt", f"checkpoint_*/*/{DEEPSPEED_WEIGHTS}"),
)
RARE_PARTS = ("input_size", "preencoder", "postencoder")
# A setting that only another task's config has: that task, and what its model does.
OTHER_TASKS = {
    "synthesizer": ("s2st", "translates speech into speech"),
    "src_token_list": ("st", "translates"),
    "postdecoder": ("slu", "takes a transcript beside the audio"),
}


def read_index(root: Path) -> Index:
    """The config and the weights that a model-zoo archive or an espnet3 bundle names, if any."""
    if not (path := root / INDEX).is_file():
        return None
    index = read_mapping(path)
    named = {
        **get_config_section(index, "files", path),
        **get_config_section(index, "yaml_files", path),
    }
    files = {key: root / str(name) for key, name in named.items()}
    config, weights = files.get("asr_train_config"), files.get("asr_model_file")
    if config is None and "training_config" not in files:
        raise ModelError(f"{path} has no asr_train_config, so this is not a speech recogniser")
    if config is None:  # a bundle holds one experiment
        config = find_first_match(root, ("exp/**/config.yaml", "*/config.yaml"), "experiment")
    if weights is None and (inference := files.get("inference_config")):
        chosen = get_config_section(read_mapping(inference), "model", inference).get(
            "asr_model_file"
        )
        beside_config = config.with_name(Path(str(chosen)).name)  # it begins with ${exp_dir}
        weights = beside_config if beside_config.is_file() else None
    return config, weights


def matches_config(path: Path, config: Mapping[str, Any]) -> bool:
    return True  # an ESPnet config has no key that it must have


def read_directory(
    root: Path, config_path: Path, config: dict[str, Any], weights: Path | None
) -> ModelDirectory:
    tokenizer = config.pop("tokenizer", None)  # espnet3 saves how it trained the BPE model
    if isinstance(tokenizer, Mapping) and not config.get("bpemodel"):
        config["bpemodel"] = f"{tokenizer.get('save_path')}/{tokenizer.get('model_type')}.model"
    weights = weights or find_first_match(config_path.parent, WEIGHTS, "weights")
    return ModelDirectory("espnet", root, config_path, weights, config)


def build_model(directory: ModelDirectory) -> Model:
    from espnet2.asr.ctc import CTC

    _require_asr_task(directory)
    conf = directory.get_section("model_conf")
    pieces = directory.read_pieces(directory.config.get("token_list", []))
    ids = {piece: index for index, piece in enumerate(pieces)}
    blank = ids.get(conf.get("sym_blank", "<blank>"), 0)
    sos, eos = (ids.get(conf.get(s, "<sos/eos>"), len(pieces) - 1) for s in ("sym_sos", "sym_eos"))
    features = _build_features(directory)
    model = create_model(
        directory, features, Vocabulary(pieces, _build_joiner(directory), blank, {sos, eos})
    )
    model.toolkit_parts = [
        f"{k}: {directory.config[k]}" for k in RARE_PARTS if directory.config.get(k)
    ]
    if isinstance(features.frontend, nn.Module):
        model.network["frontend"] = features.frontend
        if not isinstance(features.frontend, EspnetLogMel):
            model.toolkit_parts.append(f"frontend: {directory.config.get('frontend', 'default')}")
    width = model.encoder.output_size()
    if directory.config.get("postencoder"):
        model.network["postencoder"] = last = build_part(directory, "postencoder", input_size=width)
        width = last.output_size()

    ctc_weight = directory.get_number(conf, "ctc_weight", 0.5)
    decoder = directory.config.get("decoder")
    has_big_blanks = bool(conf.get(BIG_BLANKS))  # then ESPnet's search alone knows its tokens
    if decoder == "transducer" and not has_big_blanks:
        _add_transducer(model)
    if ctc_weight > 0 and not has_big_blanks:
        model.network["ctc"] = ctc = CTC(len(pieces), width)
        model.add_ctc(ctc.ctc_lo)
    if decoder == "transformer" and ctc_weight < 1:
        create_search = _add_attention_decoder(model, width, sos, eos)
        model.add_beam_search(BeamSearchFactory(width, create_search))
    elif decoder != "mlm":  # Mask-CTC's decoder scores no prefixes
        model.add_beam_search(BeamSearchFactory(width))
    return model


def _require_asr_task(directory: ModelDirectory) -> None:
    """The weights of these models would fit, and give wrong text."""
    directory.get_choice("model", ["espnet", "maskctc"], default="espnet")
    if directory.config.get("use_adapter"):
        directory.get_choice(
            "adapter", ["lora"], default="lora"
        )  # no other is merged into the weights
    for setting, (task, kind) in OTHER_TASKS.items():
        if directory.config.get(setting):
            raise directory.make_error(
                f"this model {kind} (it has {setting}). Run it with espnet2.bin.{task}_inference"
            )
    if "<sop>" in directory.read_pieces(directory.config.get("token_list", [])):
        raise directory.make_error(
            "this model takes a prompt (it has <sop>). Run it with espnet2.bin.s2t_inference"
        )


def build_features_and_joiner(
    directory: ModelDirectory,
) -> tuple[Features, Callable[[list[str]], str]]:
    """What an exported model needs besides its graphs."""
    return _build_features(directory), _build_joiner(directory)


def _build_features(directory: ModelDirectory) -> Features:
    peak = directory.get_number(directory.config, "speech_volume_normalize", None)
    features = replace(_build_frontend(directory), peak=peak)
    kind = directory.get_choice("normalize", ["utterance_mvn", "global_mvn", None], "utterance_mvn")
    conf = directory.get_section("normalize_conf")
    if kind == "global_mvn":
        features = replace(features, normalize=GlobalMVN(features.size, **conf))
    elif kind == "utterance_mvn":
        features = replace(features, normalize=UtteranceMVN(**conf))
    if directory.config.get("preencoder"):
        preencoder = build_part(directory, "preencoder")
        features = replace(features, preencoder=preencoder, size=preencoder.output_size())
    return features


def _build_frontend(directory: ModelDirectory) -> Features:
    """Features that are not yet normalised."""
    if (size := directory.config.get("input_size")) is not None:
        require_count("input_size", size, minimum=1)
        return Features(partial(_refuse_audio, directory), None, 16000, 160, size)  # Kaldi's 10 ms
    conf = directory.get_section("frontend_conf")
    if directory.config.get("frontend", "default") == "default":
        with suppress(ValueError):  # a setting that only ESPnet's own class has
            log_mel = EspnetLogMel(**conf)
            return Features(log_mel, None, log_mel.fs, log_mel.hop, log_mel.size)
    frontend, rate = build_part(directory, "frontend", "default"), parse_rate(conf.get("fs", 16000))
    hop, size = measure_hop(frontend, rate), frontend.output_size()
    return Features(frontend, None, rate, hop, size, slice_seconds=NETWORK_SECONDS)


def _refuse_audio(directory: ModelDirectory, *_: object) -> NoReturn:
    raise ModelError(
        f"{directory.config_path} sets input_size: the model takes features that were computed "
        "outside ESPnet, not audio. Give them to load_model(...).recognizer().transcribe_features"
    )


def _build_joiner(directory: ModelDirectory) -> Callable[[list[str]], str]:
    kind = directory.config.get("token_type", "bpe")
    if kind == "bpe":
        from espnet2.text.sentencepiece_tokenizer import SentencepiecesTokenizer

        path = directory.bpe_model
        join = SentencepiecesTokenizer(path).tokens2text
        join([])  # it reads the file on first use, and a bad one should fail before any work
        return join
    if kind == "char":
        from espnet2.text.char_tokenizer import CharTokenizer

        return CharTokenizer().tokens2text
    return " ".join if kind in ("word", "phn") else build_rare_joiner(directory)


def _add_transducer(model: Model) -> None:
    from espnet2.asr_transducer.joint_network import JointNetwork

    size, width = len(model.vocabulary.pieces), model.encoder.output_size()
    embed, layers = _build_predictor(size, **model.directory.get_section("decoder_conf"))
    joint = JointNetwork(
        size, width, embed.embedding_dim, **model.directory.get_section("joint_net_conf")
    )
    model.network["decoder"] = nn.ModuleDict({"embed": embed, "decoder": layers})
    model.network["joint_network"] = joint
    model.add_transducer(embed, layers, joint)


def _build_predictor(
    size: int,
    rnn_type: str = "lstm",
    num_layers: int = 1,
    hidden_size: int = 320,
    dropout: float = 0,
    dropout_embed: float = 0,
    embed_pad: int = 0,
) -> tuple[nn.Embedding, nn.ModuleList]:
    """The layers of ESPnet's `TransducerDecoder`, whose module is slow to import."""
    require_choice("rnn_type", rnn_type, ("lstm", "gru"))
    kind = nn.LSTM if rnn_type == "lstm" else nn.GRU
    layers = nn.ModuleList(kind(hidden_size, hidden_size) for _ in range(num_layers))
    return nn.Embedding(size, hidden_size, padding_idx=embed_pad), layers


def _add_attention_decoder(model: Model, width: int, sos: int, eos: int) -> Callable[..., Any]:
    """Return what creates its joint search, without importing all of ESPnet."""
    with redirect_stderr(io.StringIO()):  # it prints "Failed to import" for flash_attn
        from espnet2.asr.decoder.transformer_decoder import TransformerDecoder
    nets = "espnet2.legacy.nets" if find_spec("espnet2.legacy") else "espnet.nets"  # it has moved
    search_class = resolve_name(f"{nets}.batch_beam_search:BatchBeamSearch")

    size = len(model.vocabulary.pieces)
    decoder = TransformerDecoder(size, width, **model.directory.get_section("decoder_conf"))
    model.network["decoder"], model.sentence_ends = decoder, (sos, eos)
    ctc = getattr(model.network, "ctc", None)
    scorer = ctc and resolve_name(f"{nets}.scorers.ctc:CTCPrefixScorer")(ctc, eos)
    return partial(create_joint_search, search_class, decoder, scorer, size, (sos, eos))
