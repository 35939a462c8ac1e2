# Baseline: Faster R-CNN on VGG-16, as in the paper. It needs a GPU to train.
model:
  class_path: lightning_modules.FasterRCNN
data:
  class_path: datamodules.PartData
  init_args: {batch_size: 2}
trainer:
  max_epochs: 40
  check_val_every_n_epoch: 4
  gradient_clip_val: 10
