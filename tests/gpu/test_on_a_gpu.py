"""What only a GPU can show. The other tests of this directory use it too, when there is one."""

import pytest
import torch

from prob_sparse_conformer import ProbSparseConformerEncoder
from prob_sparse_conformer.engine.cuda.probe import SWITCH
from prob_sparse_conformer.evaluation.benchmark.encoders import PAPER_SIZE

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["0", "1"], ids=["pytorch", "triton"], autouse=True)
def path(request, gpu, monkeypatch):
    monkeypatch.setenv(SWITCH, request.param)


@pytest.fixture(params=["latest", "legacy"])
def encoder(request, gpu):
    torch.compiler.reset()
    torch.manual_seed(0)
    conf = PAPER_SIZE | {"rel_pos_type": request.param}
    return ProbSparseConformerEncoder(80, **conf).eval().to(gpu)


def make_inputs(batch, frames, dtype=torch.bfloat16):
    lengths = torch.linspace(frames, frames // 4, batch).long()
    return torch.randn(batch, frames, 80, device="cuda", dtype=dtype), lengths


@pytest.mark.parametrize("shape", [(1, 1000), (4, 3000), (32, 3000)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_close_to_fp32_with_and_without_a_graph(encoder, shape, dtype, autocast):
    features, lengths = make_inputs(*shape, torch.float32)
    expected = encoder(features, lengths)[0].detach()  # with gradients, this is fp32
    if not autocast:
        encoder, features = encoder.to(dtype), features.to(dtype)
    with torch.no_grad(), torch.autocast("cuda", dtype, enabled=autocast):
        first, *later = (encoder(features, lengths)[0] for _ in range(3))
    assert (first - expected).norm() < 0.05 * expected.norm()
    torch.testing.assert_close(later, [first, first])


@pytest.mark.parametrize("shape", [(1, 1000), (32, 3000)])
def test_forward_never_waits_for_the_gpu(encoder, shape):
    encoder, (features, lengths) = encoder.bfloat16(), make_inputs(*shape)
    with torch.no_grad():
        for _ in range(2):  # compiling and recording do wait
            encoder(features, lengths)
        torch.cuda.set_sync_debug_mode("error")
        try:
            output, _, _ = encoder(features, lengths)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert output.isfinite().all()


def test_training_step_never_waits_for_the_gpu(encoder):
    features, lengths = (x.cuda() for x in make_inputs(4, 3000, torch.float32))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            output, _, _ = encoder.train()(features, lengths)
        output.square().mean().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(weight.grad.isfinite().all() for weight in encoder.parameters())


def test_hour_takes_under_4_gib(encoder):
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad():
        output, _, _ = encoder.bfloat16()(*make_inputs(1, 360_000))
    assert torch.cuda.max_memory_allocated() < 4 * 2**30
    assert output.isfinite().all()


@pytest.mark.parametrize("name", ["transducer-latest", "hybrid-legacy"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ctc_text_is_within_one_percent_of_the_cpus(shared, name, dtype):
    jiwer = pytest.importorskip("jiwer")
    from prob_sparse_conformer.models.load import load_model
    from speech import read_test_clean, texts_of

    torch.compiler.reset()
    waveforms, _ = read_test_clean(shared, step=10)
    directory = str(shared / "models" / name)
    expected = texts_of(load_model(directory).recognizer("ctc"), waveforms)
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
        actual = texts_of(load_model(directory, device="cuda").recognizer("ctc"), waveforms)
    assert jiwer.cer(expected, actual) <= 0.01
