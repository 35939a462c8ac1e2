# No Spare Parts with the paper's settings: selective search, warped crops, GoogLeNet.
model:
  class_path: lightning_modules.PartSharing
  init_args:
    backbone: googlenet
    features: warped
    regions: selective_search
    image_size: 256
    num_candidates: null
    budget: 1000
    rounds: 2000
    fusion: bootstrap
    global_rounds: 2000
    refit: false
data:
  class_path: datamodules.CategoryData
trainer:
  max_epochs: -1  # The module stops training when its fit is complete.
