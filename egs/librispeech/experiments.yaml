# The fine-tunings behind docs/experiments.md: half an hour or more of one core each. Use with --init.
finetune:
  freeze_param: [encoder.embed] # the subsampler, whose gradient is an eighth of a step
  freeze_batch_norm: true
  specaug_conf:
    apply_time_warp: false
    freq_mask_width_range: [0, 15]
    num_freq_mask: 2
    time_mask_width_ratio_range: [0.0, 0.03]
    num_time_mask: 3
  batch_bins: 800000
  num_iters_per_epoch: 250
  max_epoch: 5
  num_workers: 0
  optim_conf: {lr: 0.0002, betas: [0.9, 0.98], weight_decay: 0.01, fused: true}
  scheduler: piecewiselinearwarmuplr
  scheduler_conf:
    warmup_steps_list: [0, 60, 1251]
    warmup_lr_list: [0.0, 0.0002, 0.0]

teach:
  batch_bins: 380000
  num_iters_per_epoch: 600
  max_epoch: 13
  optim_conf: {lr: 0.0003, betas: [0.9, 0.98], weight_decay: 0.01, fused: true}
  scheduler_conf:
    warmup_steps_list: [0, 60, 7801]
    warmup_lr_list: [0.0, 0.0003, 0.0]

average:
  best_epochs: 2

sweeps:
  sparse_rate: [0.125, 0.35, 0.5, 0.8]
  share_layers: [1, 4, 12]
