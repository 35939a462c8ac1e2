# DeepVoting: the size of the voting kernel.
recipe: deepvoting-plus
grid:
  model.kernel_size: [11, 15, 19]
seeds: [0, 1, 2]
shared: {model.scale_run: scalenet}
table: {metric: test/mAP, rows: model.kernel_size, columns: level, baseline: 15}
