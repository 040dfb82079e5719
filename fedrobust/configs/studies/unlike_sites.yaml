# Ten sites, each with its own camera. Needs bottle and commutator in --data_root.
data:
  check_labels: false  # so that the rules are compared on the same images
federated:
  num_clients: 10
  partitioning: appearance
aggregation:
  global_bank_size: 2000
output:
  dir: outputs/unlike_sites
study:
  title: Sites with their own lighting, blur or noise
  seeds: [1, 2, 3, 4, 5]
  grids:
    - category: [bottle]
      model.backbone: [resnet18]
      model.coreset_ratio: [0.023]
      strategy: [robust]
    - category: [commutator]
      model.coreset_ratio: [0.055]
      strategy: [robust]
