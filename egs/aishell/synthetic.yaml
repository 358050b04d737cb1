# A small CTC model for the corpus that synthesise.py writes, sized for one CPU core.
# docs/mandarin.md has the commands and the results.
data:
  speeds: [1.0] # the synthesiser already varies the pace

model:
  frontend_conf: {fs: 16000, n_fft: 512, win_length: 400, hop_length: 200, n_mels: 40}
  encoder_conf:
    output_size: 96
    attention_heads: 2
    linear_units: 192
    num_blocks: 4
    input_layer: conv1d3 # conv2d would cost more than all the blocks
    dropout_rate: 0.0
    positional_dropout_rate: 0.0
    rel_pos_type: latest
    macaron_style: true
    cnn_module_kernel: 9
  decoder: null
  decoder_conf: {}
  joint_net_conf: null
  model_conf: {ctc_weight: 1.0, report_cer: false, report_wer: false}

train:
  specaug_conf:
    apply_time_warp: false
    freq_mask_width_range: [0, 6]
    num_freq_mask: 2
    apply_time_mask: false
  batch_bins: 320000 # 20 s
  accum_grad: 1
  num_iters_per_epoch: 500 # about one pass over the corpus
  max_epoch: 7
  optim_conf: {weight_decay: 0.01, fused: true}
  scheduler: piecewiselinearwarmuplr
  scheduler_conf:
    warmup_steps_list: [0, 200, 1800, 3501]
    warmup_lr_list: [0.0, 0.003, 0.003, 0.0]
  keep_nbest_models: 1
  num_workers: 0
  use_matplotlib: false
  use_tensorboard: false

finetune:
  max_epoch: 6
  optim_conf: {weight_decay: 0.01, fused: true}
  scheduler_conf:
    warmup_steps_list: [0, 100, 1500, 3001]
    warmup_lr_list: [0.0, 0.003, 0.003, 0.0]

average:
  best_epochs: 1 # the rate falls to zero, which does what averaging would

decode:
  beam_size: 1
  ctc_weight: 1.0
