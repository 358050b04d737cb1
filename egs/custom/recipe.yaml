# Your own speech, which --corpus DIR names: Kaldi-style DIR/train, DIR/dev and DIR/test, or for
# `taught` a directory of recordings. A missing dev or test is held out from train.
source:
  layout: kaldi

configs: ../../conf/recipes

data:
  train: [train]
  valid: [dev]
  test: [test]
  max_seconds: 30
  token_type: auto
  metric: auto
