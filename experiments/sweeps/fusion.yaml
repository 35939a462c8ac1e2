# No Spare Parts: bootstrap, late and early fusion with the global feature, by budget (Figure 10).
recipe: categorize
grid:
  fusion:
    bootstrap: {model.fusion: bootstrap}
    late: {model.fusion: late}
    early: {recipe: bag-of-parts, model.fusion: early, model.kernel: linear}
  model.budget: [100, 200, 500, 1000]
settings: {model.refit: false, model.rounds: 2000}
seeds: [0, 1, 2]
table: {rows: fusion, columns: model.budget, baseline: bootstrap}
