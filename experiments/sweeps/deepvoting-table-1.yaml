# DeepVoting's Table 1: six methods on six vehicle classes, with parameter counts and inference times.
# For other data, replace the classes with --sweep.grid.data.object_class "[bus, motorbike]".
grid:
  data.object_class: [aeroplane, bicycle, bus, car, motorbike, train]
  method:
    KVC: {recipe: kvc}
    DVC: {recipe: dvc}
    VT: {recipe: vt}
    FR: {recipe: faster-rcnn}
    DV: {recipe: deepvoting}
    DV+: {recipe: deepvoting-plus}
seeds: [0, 1, 2]
shared: {model.scale_run: scalenet}
table:
  metric: test/mAP
  rows: data.object_class
  columns: [level, method]
  only_columns:
    - {level: L0}
    - {method: [VT, FR, DV, DV+]}
  mean_over: data.object_class
  baseline: {method: FR}
  extras: [num_parameters, inference_ms]
  detail: mean
