# DeepVoting: dropout on the visual concepts.
recipe: deepvoting-plus
grid:
  model.dropout: [0.0, 0.25, 0.5, 0.75]
seeds: [0, 1, 2]
shared: {model.scale_run: scalenet}
table: {metric: test/mAP, rows: model.dropout, columns: level, baseline: 0.5}
