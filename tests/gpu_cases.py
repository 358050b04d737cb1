"""What the tests of a GPU's two paths share."""

import copy
from importlib import import_module

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from encoder_cases import FEATURES

SPARSE = {"sparse_rate": 0.3, "near_frames": 2, "pool_frames": 2, "dense_below": 10}


def make_batch(*lengths, padding=0):
    features = torch.randn(len(lengths), max(lengths) + padding, FEATURES)
    for row, length in enumerate(lengths):
        features[row, length:] = torch.nan
    return features, torch.tensor(lengths)


def assert_matches_cpu(encoder, features, lengths, mode=torch.no_grad):
    """Inference against the differentiable path, on the CPU."""
    expected = copy.deepcopy(encoder).cpu()(features, lengths)
    with mode():
        actual = encoder(features.to(next(encoder.parameters()).device), lengths)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_device=False)
    return actual[0]


def get_runner(encoder):
    """The prepared model of the encoder's last call."""
    return encoder._cache.entry[1]


def replicate_module(module, monkeypatch):
    """Two replicas as `DataParallel` makes them. Without a GPU, clones stand in for its copies."""
    replication = import_module("torch.nn.parallel.replicate")
    if not torch.cuda.is_available():

        def broadcast(tensors, devices, detach=False):
            return [[x.clone() for x in tensors] for _ in devices]

        monkeypatch.setattr(replication, "_broadcast_coalesced_reshape", broadcast)
    return replication.replicate(module, [0, 0], detach=not torch.is_grad_enabled())


class ForbidHostTensors(TorchDispatchMode):
    """Copying a tensor to a GPU would wait for it, as reading one does."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten.lift_fresh.default
        assert not any(x.is_cpu and x.dim() for x in tree_leaves(args) if torch.is_tensor(x))
        return operator(*args, **(kwargs or {}))
