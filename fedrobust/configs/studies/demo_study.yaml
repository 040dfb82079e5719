# A small study on generated parts: five sites, four good variants, one attacker. It takes a few minutes.
data:
  synthetic: {train_images: 200, test_images: 24, variants: 4, sites_per_variant: 3}
model:
  backbone: resnet18
preprocessing:
  size: [160, 160]
aggregation:
  global_bank_size: 1000
inference:
  expect_other_sites_parts: true  # every site is tested on all four variants
output:
  dir: outputs/demo_study
study:
  title: Demo study on generated parts
  seeds: [0, 1, 2]
  grids:
    - defence:
        union: {}
        union + zscore: {aggregation.client_scoring: zscore}
        robust: {aggregation.strategy: robust}
      attack: [none, flood, plant_defects]
    - epsilon: [2, 10]
    - detector: [gaussian]  # the private runs' kind of model, with no noise
