import pytest
import torch

from prob_sparse_conformer.attention.backends import choice
from prob_sparse_conformer.engine import cuda_backend
from prob_sparse_conformer.engine.cuda import probe


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="module")
def gpu():
    """The GPU, or without one the CPU, made to take a GPU's plain PyTorch path."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(probe.SWITCH, "0")
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        if torch.cuda.is_available():
            yield torch.device("cuda")
            return
        patch.setattr(cuda_backend, "is_gpu_inference", is_inference)
        patch.setattr(cuda_backend, "is_gpu_training", is_training)
        patch.setattr(cuda_backend, "has_bf16", lambda device: True)
        patch.setattr(choice, "MAX_MASKED_KEYS_ON_CPU", choice.MAX_MASKED_KEYS_ON_GPU)
        yield torch.device("cpu")


def is_inference(module, x):
    return not (module.training or torch.is_grad_enabled())


def speed_up_interpreter(patch):
    """It patches the language again at each call within a kernel. Once for each module will do."""
    from triton.runtime.interpreter import InterpretedFunction

    call_with_patching, patched_modules = InterpretedFunction.__call__, set()

    def call(function, *arguments, **options):
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*arguments, **options)
        patched_modules.add(function.fn.__module__)
        return call_with_patching(function, *arguments, **options)

    patch.setattr(InterpretedFunction, "__call__", call)


def is_training(module, x):
    return module.training and torch.is_grad_enabled()


@pytest.fixture(scope="module")
def device(gpu):
    """Turns the Triton path on: on the GPU, or without one on the CPU, in Triton's interpreter."""
    pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(probe.SWITCH)
        if gpu.type == "cpu":  # the interpreter is slow, so the probe is short
            patch.setattr(probe, "has_triton", lambda device: True)
            patch.setattr(probe, "LENGTHS", (12, 3))
            patch.setattr(probe, "DENSE_BELOW", 8)
            speed_up_interpreter(patch)
        yield gpu
