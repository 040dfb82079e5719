# How often z-scores find textbook attackers and flag honest sites. Needs bottle and commutator in --data_root.
data:
  check_labels: false  # so that the rules are compared on the same images
aggregation:
  global_bank_size: 500
  client_scoring: zscore
output:
  dir: outputs/detection
study:
  title: Z-score detection
  seeds: [1, 2, 3, 4, 5]
  grids:
    - data: &data
        commutator, DINOv2: {data.categories: commutator, model.coreset_ratio: 0.055}
        bottle, ResNet-18: {data.categories: bottle, model.backbone: resnet18, model.coreset_ratio: 0.023}
      federated.num_clients: [10]
      attack: &attacks [none, scaling, noise, sign_flip]
      fraction: [0.1, 0.2, 0.3, 0.4]
    - data: *data
      federated.num_clients: [5]
      attack: *attacks
      fraction: [0.2, 0.4]  # of five sites, 10% to 30% are all one site
