# Baseline: each part by one of DeepVoting's concepts.
model:
  class_path: lightning_modules.DVC
data:
  class_path: datamodules.PartData
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
