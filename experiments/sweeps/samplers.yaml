# No Spare Parts: maximum exploiting against three other samplers, by budget (Figure 9b).
recipe: categorize
grid:
  model.sampler: [max_exploit, tieu_viola, uniform, epsilon_greedy]
  model.budget: [100, 200, 500, 1000]
settings: {model.refit: false, model.rounds: 2000}
seeds: [0, 1, 2]
table: {rows: model.sampler, columns: model.budget, baseline: max_exploit}
