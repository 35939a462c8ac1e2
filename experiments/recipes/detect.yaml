# Our best part detector, and the one for your own images: DINOv2-S, any number of objects.
model:
  class_path: lightning_modules.Detect
data:
  class_path: datamodules.PartData
trainer:
  max_epochs: 50
  check_val_every_n_epoch: 10
