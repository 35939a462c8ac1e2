# DeepVoting's Table 2: Faster R-CNN's proposals and classifier under occlusion, against DeepVoting+.
# Table 1's sweep has the same trials: partwise table DIR --preset deepvoting-table-2.
grid:
  data.object_class: [aeroplane, bicycle, bus, car, motorbike, train]
  method:
    FR: {recipe: faster-rcnn}
    DV+: {recipe: deepvoting-plus}
seeds: [0, 1, 2]
shared: {model.scale_run: scalenet}
table:
  metric: [test/proposal_recall, test/mAP_true_proposals, test/mAP]
  rows: data.object_class
  columns: [metric, method, level]
  only_columns:
    - {metric: test/proposal_recall, method: FR}
    - {metric: test/mAP_true_proposals, method: FR, level: [L1, L2, L3]}
    - {metric: test/mAP, method: DV+, level: [L1, L2, L3]}
  mean_over: data.object_class
  baseline: {}
  extras: [num_parameters, inference_ms]
  detail: mean
