# DeepVoting: the number of visual concepts.
recipe: deepvoting-plus
grid:
  model.num_concepts: [64, 128, 256, 512]
seeds: [0, 1, 2]
shared: {model.scale_run: scalenet}
table: {metric: test/mAP, rows: model.num_concepts, columns: level, baseline: 256}
