# The attack-by-defence tables of docs/results.md: ten sites, three of them attacking.
# Needs bottle (MVTec AD) and commutator (KolektorSDD) in --data_root.
data:
  check_labels: false  # so that the rules are compared on the same images
federated:
  num_clients: 10
aggregation:
  global_bank_size: 2000
attack:
  malicious_fraction: 0.3
output:
  dir: outputs/poisoning
study:
  title: Attacks against defences
  seeds: [1, 2, 3, 4, 5]
  grids:
    - data: &all_data  # each ratio gives a site about 400 rows to send
        commutator, DINOv2: &dino {data.categories: commutator, model.coreset_ratio: 0.055}
        commutator, ResNet-18: {data.categories: commutator, model.backbone: resnet18, model.coreset_ratio: 0.019}
        bottle, ResNet-18: {data.categories: bottle, model.backbone: resnet18, model.coreset_ratio: 0.023}
      strategy: [federated_coreset, robust]
      attack: [none, plant_defects, plant_only]
    - data: *all_data
      strategy: [federated_coreset, robust]
      attack: [plant_defects]
      attack.plant_test_defects: [true]
    - data:
        commutator, DINOv2: *dino
      defence:
        union: {}
        union + zscore: {aggregation.client_scoring: zscore}
        fedavg: {aggregation.strategy: fedavg}
        coordinate_median: {aggregation.strategy: coordinate_median}
        median + mixing: {aggregation.strategy: coordinate_median, aggregation.nearest_neighbor_mixing: true}
        trimmed_mean: {aggregation.strategy: trimmed_mean}
        krum: {aggregation.strategy: krum}
        multi_krum: {aggregation.strategy: multi_krum}
        bulyan: {aggregation.strategy: bulyan}
        geometric_median: {aggregation.strategy: geometric_median}
        centered_clipping: {aggregation.strategy: centered_clipping}
        quorum: {aggregation.strategy: quorum}
        quorum_scoring: {aggregation.strategy: quorum_scoring}
        robust: {aggregation.strategy: robust}
      attack: [none, scaling, noise, sign_flip, plant_defects, plant_only, stealthy_plant, mislabelled, little_is_enough,
        inner_product, min_max, mimic, flood, inflate_count, inflate_scores, non_finite]
