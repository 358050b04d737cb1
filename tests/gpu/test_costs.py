"""What the default path launches and holds at the paper's size, counted on meta tensors."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from encoder_cases import FEATURES, POSITIONS, build_small_encoder
from gpu_cases import ForbidHostTensors
from prob_sparse_conformer.evaluation.benchmark import counting, parts
from prob_sparse_conformer.evaluation.benchmark.encoders import EspnetSize

ON_A_GPU = "default-bf16"  # what `auto` means there


@pytest.fixture(scope="module")
def cost():
    with torch.device("meta"):
        size = cache(lambda positions: EspnetSize("paper", None, positions))
        size("latest"), size("legacy")

    @cache
    def cost(row, part, batch, seconds, positions="latest"):
        encoder = size(positions).build_encoder(row).to("meta")
        features = torch.empty(batch, 100 * seconds, 80, device="meta")
        lengths = torch.full((batch,), 100 * seconds)
        if part is parts.create_inference_job and row != "stock":  # the first call prepares
            part(encoder, features[:1, :10], torch.tensor([10]))()
        return counting.count_operations(part(encoder, features, lengths))

    return cost


@pytest.mark.parametrize(
    ("row", "part", "batch", "seconds", "positions", "max_ratio"),
    [
        (ON_A_GPU, parts.create_inference_job, 1, 7, "latest", 1.0),
        (ON_A_GPU, parts.create_inference_job, 1, 17, "latest", 1.0),
        (ON_A_GPU, parts.create_inference_job, 1, 30, "latest", 1.0),
        (ON_A_GPU, parts.create_inference_job, 32, 30, "latest", 1.0),
        (ON_A_GPU, parts.create_inference_job, 1, 30, "legacy", 1.0),
        ("default-fp32", parts.create_inference_job, 1, 30, "latest", 1.0),
        (ON_A_GPU, parts.create_inference_job, 8, 120, "latest", 1.5),
        (ON_A_GPU, parts.create_inference_job, 1, 3600, "latest", 1.5),
        ("default", parts.create_training_job, 1, 30, "latest", 1.1),
        ("default", parts.create_training_job, 32, 30, "latest", 1.1),
        ("default", parts.create_training_job, 1, 30, "legacy", 1.1),
        ("layer-type-bf16", parts.create_inference_job, 1, 7, "latest", 1.2),
        ("layer-type-bf16", parts.create_inference_job, 1, 30, "latest", 1.2),
        ("layer-type-bf16", parts.create_inference_job, 32, 30, "latest", 1.2),
        ("layer-type", parts.create_training_job, 1, 30, "latest", 1.2),
    ],
)
def test_operation_count_is_bounded_relative_to_stock(
    cost, row, part, batch, seconds, positions, max_ratio
):
    stock = cost("stock", part, batch, 30, positions)  # its count is the same at every length
    assert cost(row, part, batch, seconds, positions).operations <= max_ratio * stock.operations


def test_training_step_holds_no_more_than_stocks(cost):
    plugin, stock = (cost(row, parts.create_training_job, 32, 10) for row in ("default", "stock"))
    assert plugin.peak_mib <= stock.peak_mib


@pytest.mark.parametrize("row", [ON_A_GPU, "default-fp32"])
def test_hour_takes_under_4_gib(cost, row):
    assert cost(row, parts.create_inference_job, 1, 3600).peak_mib < 4096


@pytest.mark.parametrize("part", [parts.create_inference_job, parts.create_training_job])
@pytest.mark.parametrize("kind", POSITIONS)
@pytest.mark.parametrize(
    ("frames", "changes"), [(2000, {}), (4000, {"lazy": "value"}), (9000, {"max_context": None})]
)
def test_nothing_waits_for_the_gpu(part, kind, frames, changes):
    encoder = build_small_encoder(num_blocks=1, **POSITIONS[kind]).to("meta")
    encoder.options = replace(encoder.options, precision="bf16", **changes)
    features = torch.empty(2, frames, FEATURES, device="meta")
    with ForbidHostTensors():
        cost = counting.count_operations(
            part(encoder, features, torch.empty(2, device="meta").long())
        )
    assert cost.operations > 0
