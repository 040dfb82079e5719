# The table of methods against categories, for every category in --data_root. --categories can add elpv.
# All methods have the same features, sites and test images. Two of the seven sites lie in the attacked settings.
data:
  defects_per_site: 3
  test_taught_groups: false
  test_part: final
  group_pattern_by_category:
    commutator: 'kos\d+'
    ball_screw: '([^/_]+)_[^/]*$'
  split_groups_of: [ball_screw]  # dealt whole, its nine places would leave a site as few as two photos
federated:
  num_clients: 7
model:
  backbone: dinov2_small
  blocks: [3, 6, 8]
  precision: int8
aggregation:
  global_bank_size: 3000
attack:
  malicious_fraction: 0.3
  planted_share: 0.2
output:
  dir: outputs/comparison
  max_measured_sites: 5  # the two that lie in some settings are in no mean
study:
  title: Methods against categories
  seeds: [0, 1, 2]
  timed: true
  anomalib:
    PaDiM: {model: Padim, params: {backbone: resnet18}}
  grids:
    - method:
        PatchCore, federated coreset: {}
        PatchCore, k-means: {aggregation.strategy: kmeans}
        PatchCore, FedAvg: {aggregation.strategy: fedavg}
        PatchCore, median: {aggregation.strategy: coordinate_median}
        PatchCore, FedAvg with z-scores: {aggregation.strategy: fedavg, aggregation.client_scoring: zscore}
        PatchCore, robust: {aggregation.strategy: robust}
        PatchCore, ε=5: {differential_privacy.epsilon: 5}
      attack: [none, plant_only]
    - method:
        Classifier, FedAvg: {model.detector: classifier, aggregation.strategy: fedavg}
        Head, FedAvg: {model.detector: head, aggregation.strategy: fedavg}
        Head, robust (recommended): {model.detector: head, aggregation.strategy: robust}
      threat:
        none: {}
        inner_product: {attack.type: inner_product, attack.params: {factor: 10}}
    - method:
        Private lesson, ε=5, noise once: {model.detector: head, differential_privacy: {epsilon: 5, noise: shared}}
