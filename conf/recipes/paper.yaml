# The Conformer-Transducer of Wang, Sun, Xie and Ma (2021). docs/recipes.md says which of these
# figures are the paper's. The other files here replace single keys of these sections.
data:
  speeds: [0.9, 1.0, 1.1]
  min_seconds: 0.2
  max_utterances: null
  bpe_size: 1000

# model, train, finetune and teach take the options of espnet2.bin.asr_train.
model:
  frontend_conf: {fs: 16000, n_fft: 512, win_length: 400, hop_length: 160}
  normalize: global_mvn
  encoder: prob_sparse_conformer
  encoder_conf:
    output_size: 256
    attention_heads: 4
    linear_units: 2048
    num_blocks: 16
    input_layer: conv2d
    rel_pos_type: latest
    macaron_style: true
    cnn_module_kernel: 3
  decoder: transducer
  decoder_conf: {rnn_type: lstm, num_layers: 1, hidden_size: 512, dropout: 0.1, dropout_embed: 0.2}
  joint_net_conf: {joint_space_size: 512}
  model_conf: {ctc_weight: 0.3, report_cer: false, report_wer: false}

train:
  specaug: specaug
  specaug_conf:
    apply_time_warp: false
    freq_mask_width_range: [0, 27]
    num_freq_mask: 2
    time_mask_width_ratio_range: [0.0, 0.05]
    num_time_mask: 5
  batch_type: length
  batch_bins: 2400000 # samples over all GPUs, padding included: 150 s
  accum_grad: 4
  max_epoch: 60
  optim: adamw
  optim_conf: {lr: 0.0015, weight_decay: 0.001}
  scheduler: warmuplr
  scheduler_conf: {warmup_steps: 25000}
  keep_nbest_models: 10
  use_amp: true # on a GPU, or a CPU that has bf16
  num_workers: 4
  num_att_plot: 0

finetune: # where it differs from train
  max_epoch: 20
  optim_conf: {lr: 0.0005, weight_decay: 0.001}
  scheduler_conf: {warmup_steps: 2500}

teach: {} # where a fine-tuning with the dense model as teacher differs from finetune

average:
  best_epochs: 10

decode: # for espnet2.bin.asr_inference
  beam_size: 10

sweeps:
  sparse_rate: [0.125, 0.25, 0.35, 0.5, 0.65, 0.8]
  share_layers: [1, 2, 4, 8, 16]
