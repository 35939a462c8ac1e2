# Results published in the papers, in percent. A table is shown if a run has its `required_metric`.
tables:
  - required_metric: test/L0/mAP
    title: DeepVoting (Zhang et al., 2018), mAP on its six vehicle classes
    columns: [L0, L1, L2, L3]
    rows:
      - [KVC, 28.0]
      - [DVC, 30.4]
      - [VT, 53.1, 38.0, 28.6, 20.1]
      - [Faster R-CNN, 73.6, 48.3, 35.0, 23.0]
      - [DeepVoting, 72.0, 53.7, 42.6, 31.6]
      - [DeepVoting+, 74.0, 58.0, 46.9, 35.2]
      - ["DeepVoting, true scale", 74.5]
      - ["DeepVoting, kernel 11", null, null, null, 30.6]
      - ["DeepVoting, kernel 19", null, null, null, 31.8]
      - ["DeepVoting, cars only", 80.4, 56.1, 40.0, 27.3]
      - ["DeepVoting+, cars only", 80.6, 57.3, 41.7, 29.4]
  - required_metric: test/mAP_11point
    title: No Spare Parts (Mettes et al., 2016), on GoogLeNet
    columns: [VOC 2007 mAP, MIT67 accuracy]
    rows:
      - [Global feature, 85.3, 69.3]
      - [Global feature and own parts, 89.6]
      - [Global feature and other parts, 88.6]
      - [Global feature and context parts, 86.1]
      - [500 shared parts, 89.1]
      - ["1,000 shared parts", 89.7]
      - ["Bootstrap fusion, 50 parts a category", 90.7, 77.4]
