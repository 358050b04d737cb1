model: ProbSparseModel
model_conf:
  ctc_weight: 0.3
  blank_id: 0
  sos: null
  eos: null
  unspoken_ids:
  - 27
decoder: auto
encoder: prob_sparse_conformer
encoder_conf:
  attention_heads: 2
  cnn_module_kernel: 7
  linear_units: 16
  num_blocks: 1
  output_size: 16
  rel_pos_type: latest
  sparse_rate: 0.125
  sample_factor: 5
  share_layers: 4
  selection: kl
  lazy: pooled
  near_frames: 4
  pool_frames: 4
  max_context: 256
  dense_below: 0
decoder_class: rnnt_decoder
decoder_conf:
  embed_size: 8
  hidden_size: 8
joint_network_conf:
  joint_space_size: 8
  joint_activation_type: tanh
frontend: ProbSparseLogMel
frontend_conf:
  hop_length: 160
  n_fft: 256
  n_mels: 16
  mel_file: mel_filters.npy
normalize: ProbSparseStandardize
normalize_conf:
  norm_vars: true
tokenizer: ProbSparseTokenizer
tokenizer_conf:
  token_type: bpe
  unk_symbol: <unk>
  bpemodel: bpe.model
  token_list: tokens.json
