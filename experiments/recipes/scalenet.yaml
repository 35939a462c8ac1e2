# ScaleNet alone, on VGG-16, for detectors to share through --model.scale_run.
model:
  class_path: lightning_modules.ScaleNet
data:
  class_path: datamodules.PartData
trainer:
  max_epochs: 30
