# Baseline: each part by one k-means concept of VGG-16.
model:
  class_path: lightning_modules.KVC
data:
  class_path: datamodules.PartData
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
