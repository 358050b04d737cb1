# Fine-tunes a hybrid or CTC model that `prob-sparse convert --to funasr` wrote, with
# funasr.bin.train. The directory supplies the network, the frontend and the tokens.
model: ??? # the directory, or its owner/name
device: ${prob_sparse_device:} # cuda if there is a GPU, and otherwise cpu

specaug: SpecAug
specaug_conf:
  freq_mask_width_range: [0, 27]
  num_freq_mask: 2
  time_mask_width_ratio_range: [0.0, 0.05]
  num_time_mask: 5

dataset: AudioDataset
dataset_conf:
  index_ds: IndexDSJsonl
  batch_sampler: EspnetStyleBatchSampler
  batch_type: length
  batch_size: 25000 # in feature frames
  num_workers: 4

train_conf:
  accum_grad: 1
  grad_clip: 5
  max_epoch: 10
  keep_nbest_models: 5
  avg_nbest_model: 5
optim: adam
optim_conf:
  lr: 0.0001
scheduler: warmuplr
scheduler_conf:
  warmup_steps: 1000
