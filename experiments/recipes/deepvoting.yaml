# DeepVoting with the paper's settings: VGG-16 pool4, trained on object crops.
model:
  class_path: lightning_modules.DeepVoting
data:
  class_path: datamodules.PartData
trainer:
  max_epochs: 20
