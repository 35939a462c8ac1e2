# DeepVoting: each method at each occlusion level.
# For one row per object class, add --sweep.grid.data.object_class "[bus, car]".
grid:
  method:
    KVC: {recipe: kvc}
    DVC: {recipe: dvc}
    VT: {recipe: vt}
    Faster R-CNN: {recipe: faster-rcnn}
    Faster R-CNN FPN: {recipe: faster-rcnn-fpn}
    DeepVoting: {recipe: deepvoting}
    DeepVoting+: {recipe: deepvoting-plus}
    detect: {recipe: detect}
seeds: [0, 1, 2]
shared: {model.scale_run: scalenet}
table: {metric: test/mAP, rows: method, columns: level, baseline: DeepVoting}
