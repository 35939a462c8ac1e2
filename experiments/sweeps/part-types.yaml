# No Spare Parts: own, other and context parts, each added to the global feature (Figures 5 and 6).
recipe: part-types
grid:
  parts:
    none: {recipe: linear-probe, model.penalty: 0.1}
    own: {model.part_type: own}
    other: {model.part_type: other}
    context: {model.part_type: context}
seeds: [0, 1, 2]
table: {metric: test/mAP, rows: parts, baseline: none}
