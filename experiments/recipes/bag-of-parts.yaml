# Parts ranked by entropy for each category, and an SVM, on categorize's features.
model:
  class_path: lightning_modules.BagOfParts
data:
  class_path: datamodules.CategoryData
trainer:
  max_epochs: -1  # The module stops training when its fit is complete.
