model: ProbSparseModel
model_conf:
  ctc_weight: 1.0
  blank_id: 0
  sos: null
  eos: null
  unspoken_ids:
  - 1
  - 2
decoder: auto
encoder: prob_sparse_conformer
encoder_conf:
  attention_heads: 2
  cnn_module_kernel: 7
  input_layer: linear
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
decoder_class: null
frontend: WavFrontend
frontend_conf:
  lfr_m: 1
  lfr_n: 3
  dither: 0.0
  cmvn_file: am.mvn
specaug: null
specaug_conf: {}
normalize: null
normalize_conf: {}
tokenizer: CharTokenizer
tokenizer_conf:
  unk_symbol: <unk>
  token_list: tokens.json
