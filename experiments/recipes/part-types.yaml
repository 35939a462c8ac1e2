# No Spare Parts' Experiment 1: own, other or context parts added to the global feature.
model:
  class_path: lightning_modules.PartTypes
data:
  class_path: datamodules.CategoryData
trainer:
  max_epochs: -1  # The module stops training when its fit is complete.
