# Where sharing matters: generated parts in six good variants, each known to only some of ten sites.
data:
  check_labels: false  # so that the rules are compared on the same images
  synthetic: {train_images: 210, test_images: 36, variants: 6}
federated:
  num_clients: 10
model:
  backbone: resnet18
preprocessing:
  size: [160, 160]
aggregation:
  global_bank_size: 2000
attack:
  malicious_fraction: 0.3
output:
  dir: outputs/sharing
study:
  title: The gain from sharing, by how many sites know each variant
  seeds: [1, 2, 3, 4, 5]
  grids:
    - data.synthetic.sites_per_variant: [3, 4, 5, 7]
      defence:
        union: {}
        robust: {aggregation.strategy: robust}
        robust, expecting others' parts: {aggregation.strategy: robust, inference.expect_other_sites_parts: true}
      attack: [none, plant_defects, plant_only]
