# Baseline: k-means concepts vote with their log-likelihood ratios.
model:
  class_path: lightning_modules.VT
data:
  class_path: datamodules.PartData
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
