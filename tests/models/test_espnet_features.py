import numpy as np
import pytest
import torch
from espnet2.asr.frontend.default import DefaultFrontend
from espnet2.layers.global_mvn import GlobalMVN
from espnet2.layers.utterance_mvn import UtteranceMVN
from hypothesis import given, settings
from hypothesis import strategies as st

from prob_sparse_conformer.features import log_mel, normalization

FRONTEND_CONFS = st.fixed_dictionaries(
    {},
    optional={
        "fs": st.sampled_from([8000, "16k", "22.05k"]),
        "n_fft": st.sampled_from([400, 512, 1024]),
        "win_length": st.sampled_from([None, 256, 400]),
        "hop_length": st.sampled_from([100, 160]),
        "window": st.sampled_from(log_mel.WINDOWS),
        "center": st.booleans(),
        "normalized": st.booleans(),
        "n_mels": st.sampled_from([23, 40]),
        "fmin": st.sampled_from([None, 80]),
        "htk": st.booleans(),
    },
)


def assert_same_output(plugin_module, upstream_module, batch):
    plugin_module.load_state_dict(upstream_module.state_dict())
    lengths = torch.tensor([batch.size(1)])
    torch.testing.assert_close(
        plugin_module(batch, lengths), upstream_module(batch.clone(), lengths)
    )


@pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:Empty filters")
@settings(max_examples=40)
@given(conf=FRONTEND_CONFS, length=st.integers(1600, 9000))
def test_log_mel_matches_espnet(conf, length):
    plugin_module, upstream_module = log_mel.EspnetLogMel(**conf), DefaultFrontend(**conf)
    assert plugin_module.fs == upstream_module.logmel.mel_options["sr"]
    assert_same_output(
        plugin_module,
        upstream_module,
        torch.randn(1, length, generator=torch.Generator().manual_seed(0)),
    )


@pytest.mark.parametrize("means", [{}, {"norm_means": False}])
@pytest.mark.parametrize("variances", [{}, {"norm_vars": False}, {"norm_vars": True}])
def test_normalizers_match_espnet(means, variances, tmp_path):
    features = 3 + 2 * torch.randn(1, 50, 4, generator=torch.Generator().manual_seed(0))
    conf = means | variances
    assert_same_output(normalization.UtteranceMVN(**conf), UtteranceMVN(**conf), features)
    np.savez(tmp_path / "stats.npz", count=2, sum=np.arange(4.0), sum_square=np.full(4, 9.0))
    conf["stats_file"] = tmp_path / "stats.npz"
    assert_same_output(normalization.GlobalMVN(4, **conf), GlobalMVN(**conf), features)


def test_beamformer_frontend_is_refused_by_name():
    with pytest.raises(ValueError, match="use_beamformer"):
        log_mel.EspnetLogMel(frontend_conf={"use_beamformer": True})
