"""Small encoders for tests."""

import torch

from prob_sparse_conformer import ProbSparseConformerEncoder, ProbSparseEBranchformerEncoder

FEATURES = 20
SMALL = {
    "output_size": 24,
    "attention_heads": 2,
    "linear_units": 40,
    "num_blocks": 3,
    "cnn_module_kernel": 7,
    "macaron_style": True,
    "dropout_rate": 0.0,
    "positional_dropout_rate": 0.0,
}
IN_FP32 = {"precision": "fp32"}  # so that inference can be held to the differentiable path
POSITIONS = {
    "latest": {"rel_pos_type": "latest"},
    "legacy": {},
    "absolute": {"pos_enc_layer_type": "abs_pos", "selfattention_layer_type": "selfattn"},
}
SMALL_E_BRANCHFORMER = {
    **{key: SMALL[key] for key in SMALL if key not in ("cnn_module_kernel", "macaron_style")},
    "cgmlp_linear_units": 72,
    "cgmlp_conv_kernel": 7,
    "merge_conv_kernel": 5,
    "use_ffn": True,
    "macaron_ffn": True,
}
E_BRANCHFORMER_POSITIONS = {
    "latest": {},
    "legacy": {"rel_pos_type": "legacy"},
    "absolute": {"pos_enc_layer_type": "abs_pos", "attention_layer_type": "selfattn"},
}


def perturb_vectors(module):
    """Move norms and statistics off their first values, where a wrong fold would not show."""
    for value in module.state_dict().values():
        if value.is_floating_point() and value.dim() == 1:
            value += 0.3 * torch.rand_like(value)
    return module


def build_small_encoder(seed=0, **changes):
    torch.manual_seed(seed)
    return perturb_vectors(ProbSparseConformerEncoder(FEATURES, **SMALL | IN_FP32 | changes)).eval()


def build_small_e_branchformer(**changes):
    torch.manual_seed(0)
    conf = SMALL_E_BRANCHFORMER | IN_FP32 | changes
    return perturb_vectors(ProbSparseEBranchformerEncoder(FEATURES, **conf)).eval()
