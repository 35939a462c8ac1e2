# The most accurate categorizer, and the default for your own labeled images.
model:
  class_path: lightning_modules.PartSharing
data:
  class_path: datamodules.CategoryData
trainer:
  max_epochs: -1  # The module stops training when its fit is complete.
