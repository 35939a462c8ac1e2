# DeepVoting: the scale that ScaleNet predicts against the ground-truth scale.
recipe: deepvoting-plus
grid:
  model.true_scale: [false, true]
seeds: [0, 1, 2]
shared: {model.scale_run: scalenet}
table: {metric: test/mAP, rows: model.true_scale, columns: level, baseline: false}
