# Baseline: Faster R-CNN on a ResNet-18 feature pyramid, small enough for a CPU.
model:
  class_path: lightning_modules.FasterRCNN
  init_args: {backbone: resnet18.tv_in1k, image_size: 352, pyramid_channels: 128, lr: 2.0e-4, backbone_lr: 1.0e-4}
data:
  class_path: datamodules.PartData
  init_args: {batch_size: 2}
trainer:
  max_epochs: 40
  check_val_every_n_epoch: 4
  gradient_clip_val: 10
