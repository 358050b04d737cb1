# What experiment.tar.xz was trained with, over --size tiny.
data: {speeds: [1.0]}
model:
  encoder_conf: {output_size: 4, attention_heads: 1, linear_units: 4, num_blocks: 1, rel_pos_type: latest}
  decoder_conf: {rnn_type: lstm, num_layers: 1, hidden_size: 4}
  joint_net_conf: {joint_space_size: 4}
train: {max_epoch: 1}
finetune: {max_epoch: 1}
