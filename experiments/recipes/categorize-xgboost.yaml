# The categorize recipe, with XGBoost growing the trees that select the parts.
model:
  class_path: lightning_modules.PartSharing
  init_args:
    engine: xgboost
data:
  class_path: datamodules.CategoryData
trainer:
  max_epochs: -1  # The module stops training when its fit is complete.
