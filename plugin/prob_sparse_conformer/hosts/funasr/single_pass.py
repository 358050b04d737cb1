"""Paraformer and SenseVoice keep FunASR's `inference`, and with it every option and result key."""

import copy
from typing import Any

from funasr.frontends.wav_frontend import WavFrontend

from prob_sparse_conformer.decoding.paraformer import is_sanm_decoder, run_decoder_probe
from prob_sparse_conformer.engine.heads import accelerate_linear, accelerate_module
from prob_sparse_conformer.hosts.funasr.hotwords import infer_with_hotwords
from prob_sparse_conformer.hosts.funasr.view import create_view
from prob_sparse_conformer.models.probes import attach_probe


def run_inference(network: Any, keeps_dither: bool, *args: Any, **options: Any) -> Any:
    """The network's own `inference`, with no dither, and its heads in the encoder's precision."""
    if isinstance(stock_frontend := options.get("frontend"), WavFrontend):
        frontend = copy.copy(stock_frontend)
        frontend.dither = 0.0  # or the text would vary from call to call
        if options["device"] == "cpu":
            _accelerate_heads(network, options | {"frontend": frontend, "language": "auto"})
        options["frontend"] = stock_frontend if keeps_dither else frontend
    return infer_with_hotwords(network, args, options)


def _accelerate_heads(network: Any, config: dict[str, Any]) -> None:
    """It waits for the first call, since FunASR's trainer builds an `AutoModel` too."""
    encoder = getattr(network, "encoder", None)
    if encoder is None:
        return
    if getattr(encoder, "checks_int8", False) and encoder.probe_features is None:
        attach_probe(create_view(network, config))
    if (ctc := getattr(network, "ctc", None)) is not None:
        accelerate_linear(ctc.ctc_lo, encoder)
    if is_sanm_decoder(getattr(network, "decoder", None)):
        accelerate_module(network.decoder, encoder, run_decoder_probe)
