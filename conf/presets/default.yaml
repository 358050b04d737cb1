# What `encoder: prob_sparse_conformer` does with no further option. It needs no retraining.
# Counts are in encoder frames.
encoder: prob_sparse_conformer
encoder_conf:
  sparse_rate: 0.125
  sample_factor: 5
  share_layers: 4
  selection: kl
  lazy: pooled
  near_frames: 64
  pool_frames: 32
  max_context: 256
  dense_below: auto
