# The sweep of `partwise demo`: both methods on the built-in synthetic data, with a small backbone.
grid:
  method:
    DeepVoting: &detection
      recipe: deepvoting
      data: SyntheticVehicles
      data.num_train: 80
      data.num_test: 16
      data.min_epoch_size: 0
      data.val_fraction: 0.0
      model.num_views: 1
    DeepVoting+: {<<: *detection, recipe: deepvoting-plus}
    Shared parts: &categorization
      recipe: categorize
      data: SyntheticBodies
      model.layer: layer3
      model.image_size: 256
    Linear probe: {<<: *categorization, recipe: linear-probe}
settings:
  model.backbone: resnet18.a1_in1k
  model.num_candidates: 3000
  model.rounds: 100
  trainer.max_epochs: 16
seeds: [0, 1]
shared: {model.scale_run: scalenet}
table: {metric: test/mAP, rows: method, columns: level, baseline: DeepVoting}
