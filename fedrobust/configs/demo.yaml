# Generated parts in four good variants. Each of five sites has seen only some of them.
seed: 42
data:
  synthetic: {train_images: 120, test_images: 24, variants: 4, sites_per_variant: 3}
federated:
  num_clients: 5
model:
  backbone: resnet18
aggregation:
  global_bank_size: 2000
inference:
  expect_other_sites_parts: true  # every site is tested on all four variants
output:
  dir: outputs/demo
