input_size: null
init: null
specaug: null
non_linguistic_symbols: null
cleaner: null
g2p: null
frontend: default
normalize: global_mvn
model: espnet
token_type: char
use_preprocessor: true
ctc_conf:
  brctc_group_strategy: end
  brctc_risk_factor: 0.0
  brctc_risk_strategy: exp
  ctc_type: builtin
  dropout_rate: 0.0
  ignore_nan_grad: null
  reduce: true
  zero_infinity: true
joint_net_conf: null
bpemodel: null
speech_volume_normalize: null
use_lang_prompt: false
use_nlp_prompt: false
aux_ctc_tasks: []
decoder: transformer
preprocessor: default
frontend_conf:
  hop_length: 160
  n_fft: 256
specaug_conf: {}
normalize_conf:
  stats_file: feats_stats.npz
model_conf:
  ctc_weight: 0.3
decoder_conf:
  attention_heads: 2
  linear_units: 8
  num_blocks: 1
preprocessor_conf:
  audio_pad_value: 0.0
  data_aug_num:
  - 1
  - 1
  data_aug_prob: 0.0
  delimiter: null
  force_single_channel: false
  fs: 0
  min_sample_size: -1
  nonsplit_symbol: null
  space_symbol: <space>
  speech_name: speech
  text_length_warning_thres: 500
  text_name: text
  unk_symbol: <unk>
  whisper_language: null
  whisper_task: null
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
rir_scp: null
token_list:
- <blank>
- <unk>
- <space>
- A
- B
- C
- D
- E
- F
- G
- H
- <sos/eos>
