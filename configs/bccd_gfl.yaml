# A longer run than bccd.yaml's, with augmentation. Pass -o dataset_dir=FOLDER if the data is elsewhere.
model: odet::gfl_r18.py
data:
  dataset_dir: data/bccd
  train_split: train
  val_split: val
augmentation:
  flips: both  # A smear has no up or down.
  mosaic: 0.3
  scale_jitter: 0.15
  color_jitter: 0.1
train:
  epoch_num: 12
  eval_interval: 12
learning:
  ema_decay: 0.99
metrics:
  metric: mAP
