# Logistic regression on the global feature of categorize's backbone.
model:
  class_path: lightning_modules.LinearProbe
data:
  class_path: datamodules.CategoryData
trainer:
  max_epochs: -1  # The module stops training when its fit is complete.
