# No Spare Parts: joint against separate selection, by budget (Figure 9a).
grid:
  selection:
    joint: {recipe: categorize}
    separate, chi-squared: {recipe: bag-of-parts, model.kernel: chi2}
    separate, linear: {recipe: bag-of-parts, model.kernel: linear}
  model.budget: [100, 200, 500, 1000]
settings: {model.refit: false, model.rounds: 2000}
seeds: [0, 1, 2]
table: {rows: selection, columns: model.budget, baseline: joint}
