"""Build the model that a FunASR config describes, from FunASR's parts.

`AutoModel` is not used: it skips weights that do not fit, and resets the seed and the thread count.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from funasr.frontends.wav_frontend import WavFrontend, load_cmvn
from funasr.models.ctc.ctc import CTC
from funasr.models.normalize.utterance_mvn import UtteranceMVN
from funasr.models.transducer.joint_network import JointNetwork
from funasr.models.transducer.rnnt_decoder import RNNTDecoder
from funasr.models.transformer.decoder import TransformerDecoder
from funasr.models.transformer.scorers.ctc import CTCPrefixScorer
from funasr.models.transformer.search import BeamSearch
from funasr.register import tables
from funasr.tokenizer.char_tokenizer import CharTokenizer
from funasr.tokenizer.sentencepiece_tokenizer import SentencepiecesTokenizer
from funasr.utils.postprocess_utils import sentence_postprocess
from torch import Tensor, nn

from prob_sparse_conformer.common.checks import is_number, require, require_choice, require_known
from prob_sparse_conformer.decoding import paraformer
from prob_sparse_conformer.decoding.attention import create_joint_search
from prob_sparse_conformer.decoding.options import DecodingOptions
from prob_sparse_conformer.errors import ModelError, OptionError
from prob_sparse_conformer.features import normalization
from prob_sparse_conformer.features.log_mel import ParakeetLogMel, StoredLogMel
from prob_sparse_conformer.features.pipeline import Features
from prob_sparse_conformer.modeling.subsampling import PromptInput
from prob_sparse_conformer.models import registry
from prob_sparse_conformer.models.directory import ModelDirectory
from prob_sparse_conformer.models.funasr.beam import BatchedBeamSearch
from prob_sparse_conformer.models.funasr.tokenizer import TokenListTokenizer
from prob_sparse_conformer.models.model import Model, create_model, create_transducer_search
from prob_sparse_conformer.standalone.text import TAG, tidy_spaces
from prob_sparse_conformer.standalone.vocabulary import Vocabulary

FRONTENDS = {
    "WavFrontend": WavFrontend,
    "wav_frontend": WavFrontend,
    registry.LOG_MEL_FRONTEND: StoredLogMel,
    registry.PARAKEET_FRONTEND: ParakeetLogMel,
}
PARAFORMERS = ("Paraformer", "BiCifParaformer", "SeacoParaformer")
PREDICTORS = ("CifPredictor", "CifPredictorV2", "CifPredictorV3")
SENSE_VOICE = "SenseVoiceSmall"
# Rows of SenseVoice's `embed`. A prompt is a language's, 1, 2, and a text normalisation's.
LANGUAGE_IDS = {"auto": 0, "zh": 3, "en": 4, "yue": 7, "ja": 11, "ko": 12, "nospeech": 13}
ITN_IDS = {True: 14, False: 15}
NORMALIZERS = {
    "UtteranceMVN": UtteranceMVN,
    registry.PARAKEET_NORMALIZE: normalization.ParakeetMVN,
    registry.STANDARDIZE: normalization.UtteranceMVN,
}


def build_model(directory: ModelDirectory) -> Model:
    kinds = ["Conformer", "EBranchformer", "Transformer", "CTC", "Transducer"]
    kinds += ["SANM", *PARAFORMERS, SENSE_VOICE, registry.MODEL_NAME]
    kind = directory.get_choice("model", kinds)
    conf = directory.get_section("model_conf") | dict(
        directory.config
    )  # as `AutoModel` merges them
    vocabulary = build_vocabulary(_build_tokenizer(directory), conf)
    model = create_model(directory, _build_features(directory), vocabulary)
    size, width, network = len(model.vocabulary.pieces), model.encoder.output_size(), model.network
    require("blank_id", vocabulary.blank, vocabulary.blank in range(size), "a token's number")

    ctc_weight = {"CTC": 1, SENSE_VOICE: 1, "Transducer": 0}.get(
        kind, directory.get_number(conf, "ctc_weight", 0.5)
    )
    if ctc_weight > 0:
        network["ctc"] = CTC(size, width)
    if kind == SENSE_VOICE:
        network["embed"] = nn.Embedding(max(ITN_IDS.values()) + 1, model.features.size)
    if kind == "Transducer":
        directory.get_choice("decoder", ["rnnt_decoder"])
        if directory.get_number(conf, "auxiliary_ctc_weight", 0) > 0:
            network["ctc_lin"] = nn.Linear(width, size)
    decoder = conf.get("decoder_class" if kind == registry.MODEL_NAME else "decoder")
    if decoder == "rnnt_decoder":
        network["decoder"], network["joint_network"] = build_transducer(directory, size, width)
    elif decoder == "TransformerDecoder" and ctc_weight < 1:
        network["decoder"] = TransformerDecoder(
            size, width, **directory.get_section("decoder_conf")
        )
    elif kind in PARAFORMERS and ctc_weight < 1:
        predictor_class = tables.predictor_classes[directory.get_choice("predictor", PREDICTORS)]
        network["predictor"] = predictor_class(**directory.get_section("predictor_conf"))
        require_choice("predictor_conf.threshold", network["predictor"].threshold, [1.0])
        network["decoder"] = _build_decoder(model, size, width)
        if conf.get("share_embedding"):
            network["decoder"].embed = None  # type: ignore[assignment]
    elif ctc_weight == 0:  # beside a CTC head, a rare decoder is left out
        network["decoder"] = _build_decoder(model, size, width)
    add_decoders(model, *_get_sentence_ends(conf, size))
    return model


def _build_decoder(model: Model, *sizes: int) -> nn.Module:
    """The decoder that the config names, from FunASR's registry."""
    name = model.directory.get_choice("decoder", tables.decoder_classes)
    decoder = tables.decoder_classes[name](*sizes, **model.directory.get_section("decoder_conf"))
    if not paraformer.is_sanm_decoder(decoder):  # which `export` can write
        model.toolkit_parts.append(f"decoder: {name}")
    return decoder


def build_features_and_joiner(
    directory: ModelDirectory,
) -> tuple[Features, Callable[[list[str]], str]]:
    """What an exported model needs besides its graphs."""
    return _build_features(directory), build_vocabulary(_build_tokenizer(directory), {}).join


def build_transducer(
    directory: ModelDirectory, size: int, width: int
) -> tuple[nn.Module, nn.Module]:
    """The predictor and the joint network, for `size` tokens and an encoder of that `width`."""
    predictor = RNNTDecoder(size, **directory.get_section("decoder_conf"))
    conf, outputs = directory.get_section("joint_network_conf"), size + len(directory.durations)
    conf.pop("durations", None)
    return predictor, JointNetwork(outputs, width, predictor.output_size, **conf)


def add_decoders(model: Model, sos: int, eos: int) -> None:
    """Give the model the decoders that the modules in its network allow, the default first."""
    parts: dict[str, Any] = dict(model.network.items())
    if "joint_network" in parts:
        model.add_transducer(parts["decoder"].embed, parts["decoder"].rnn, parts["joint_network"])
    if "predictor" in parts:
        model.heads["paraformer"] = parts["decoder"]
        model.decoders["paraformer"] = _create_paraformer_decoder
    if "embed" in parts:
        _add_prompts(model)
    if "ctc" in parts or "ctc_lin" in parts:
        model.add_ctc(parts["ctc"].ctc_lo if "ctc" in parts else parts["ctc_lin"])
    if "decoder" in parts and "predictor" not in parts and not model.directory.durations:
        model.sentence_ends = None if model.transducer else (sos, eos)
        model.add_beam_search(_create_beam_search)


def _add_prompts(model: Model) -> None:
    """As in `AutoModel`, the config may set SenseVoice's `language` and `use_itn`."""
    config, embedding = model.directory.config, model.network["embed"]
    itn_id = ITN_IDS[bool(config.get("use_itn"))]
    for language, index in LANGUAGE_IDS.items():
        model.prompts[language] = PromptInput(embedding, [index, 1, 2, itn_id])
    model.language = model.directory.get_choice("language", LANGUAGE_IDS, "auto")


def _create_paraformer_decoder(model: Model) -> paraformer.ParaformerDecoder:
    head, vocabulary = model.get_head("paraformer", paraformer.run_decoder_probe), model.vocabulary

    def compute_logits(encoded: Tensor, embeddings: Tensor) -> Tensor:
        return paraformer.compute_logits(head.get_inference_module(), encoded, embeddings)

    stages = partial(paraformer.predict_weights, model.network["predictor"]), compute_logits
    greedy = model.create_greedy_decoder()
    return paraformer.ParaformerDecoder(*stages, greedy, vocabulary.blank, vocabulary.special)


def _create_beam_search(model: Model, options: DecodingOptions) -> Any:
    settings = options.toolkit_options  # named as `generate` takes them
    if settings.get("lm_file") or settings.get("ngram_file"):
        raise OptionError("FunASR's searches for this model take no language model")
    require_known(settings, ("beam_size", "decoding_ctc_weight"))
    weight = settings.get("decoding_ctc_weight", options.ctc_weight)
    require("decoding_ctc_weight", weight, is_number(weight) and 0 <= weight <= 1, "from 0 to 1")
    beam_size = settings.get("beam_size", options.beam_size)
    options = replace(options, beam_size=beam_size, ctc_weight=weight)
    if (ends := model.sentence_ends) is None:
        return create_transducer_search(model, options)
    decoder, size = model.network["decoder"], len(model.vocabulary.pieces)
    scorer = CTCPrefixScorer(model.network["ctc"], ends[1]) if "ctc" in model.network else None
    search_class = BatchedBeamSearch if hasattr(decoder, "batch_score") else BeamSearch
    return create_joint_search(search_class, decoder, scorer, size, ends, options)


def wrap_features(frontend: Any, normalize: nn.Module | None) -> Features:
    if isinstance(frontend, WavFrontend):
        hop = int(frontend.fs * frontend.frame_shift / 1000) * frontend.lfr_n
    else:
        hop = frontend.hop
    return Features(frontend, normalize, frontend.fs, hop, frontend.output_size())


def build_vocabulary(tokenizer: Any, conf: Mapping[str, Any]) -> Vocabulary:
    """`conf` is the whole config, with `model_conf` merged in."""
    if isinstance(tokenizer, SentencepiecesTokenizer):
        pieces = tokenizer.sp.IdToPiece(list(range(tokenizer.get_vocab_size())))
    else:
        pieces = tokenizer.token_list
    join = _build_joiner(tokenizer)
    special = set(conf.get("unspoken_ids", _get_sentence_ends(conf, len(pieces))))
    if conf.get("model") == SENSE_VOICE:
        special |= {index for index, piece in enumerate(pieces) if TAG.fullmatch(piece)}
    return Vocabulary(
        pieces, lambda tokens: tidy_spaces(join(tokens)), conf.get("blank_id", 0), special
    )


def _build_joiner(tokenizer: Any) -> Callable[[list[str]], str]:
    if not isinstance(tokenizer, CharTokenizer):
        return tokenizer.tokens2text
    # FunASR's post-processing knows `@@` pieces and Chinese, but no mark for a space.
    if any(piece == "<space>" or piece.startswith("▁") for piece in tokenizer.token_list):
        return lambda tokens: tokenizer.tokens2text(tokens).replace("▁", " ")
    return lambda tokens: sentence_postprocess(tokens)[0]


def _get_sentence_ends(conf: Mapping[str, Any], size: int) -> tuple[int, int]:
    sos, eos = conf.get("sos", 1), conf.get("eos", 2)
    return size - 1 if sos is None else sos, size - 1 if eos is None else eos


def _build_features(directory: ModelDirectory) -> Features:
    frontend_class = FRONTENDS[directory.get_choice("frontend", FRONTENDS)]
    conf = directory.get_section("frontend_conf")
    for setting in ("cmvn_file", "mel_file"):
        if conf.get(setting):
            conf[setting] = str(directory.find_file(conf[setting]))
    if frontend_class is WavFrontend:
        conf["dither"] = 0.0
        if path := conf.get("cmvn_file"):
            _require_statistics(path, conf.get("n_mels", 80) * conf.get("lfr_m", 1))
    frontend, conf = frontend_class(**conf), directory.get_section("normalize_conf")
    kind = directory.get_choice("normalize", [*NORMALIZERS, "GlobalMVN", None])
    if kind == "GlobalMVN":
        return wrap_features(frontend, normalization.GlobalMVN(frontend.output_size(), **conf))
    return wrap_features(frontend, NORMALIZERS[kind](**conf) if kind else None)


def _require_statistics(path: str, size: int) -> None:
    """FunASR's frontend names no file when it fails on a bad one, which may be at its first use."""
    with suppress(IndexError, ValueError):
        if load_cmvn(path).size(1) >= size:
            return
    raise ModelError(f"{path} must hold {size} shifts and {size} scales, and no blank line")


def _build_tokenizer(directory: ModelDirectory) -> Any:
    kind = directory.get_choice(
        "tokenizer", ["CharTokenizer", "SentencepiecesTokenizer", registry.TOKENIZER]
    )
    conf = directory.get_section("tokenizer_conf")
    if directory.has_bpe_model:
        conf["bpemodel"] = directory.bpe_model
    if kind == "SentencepiecesTokenizer":
        return SentencepiecesTokenizer(conf["bpemodel"])
    pieces = directory.read_pieces(conf.get("token_list") or "tokens.json")
    if kind == registry.TOKENIZER:
        conf["token_list"] = pieces
        return TokenListTokenizer(**conf)
    return CharTokenizer(token_list=pieces, unk_symbol=pieces[0])  # it never has to encode
