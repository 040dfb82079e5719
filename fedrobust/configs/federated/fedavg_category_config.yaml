# AutoVI's objects at four stations, and a quality-control site that samples them all.
seed: 42
federated:
  num_clients: 5
  num_rounds: 1
  partitioning: category
  client_assignments:
    0: [engine_wiring]
    1: [underbody_pipes, underbody_screw]
    2: [tank_screw, pipe_staple]
    3: [pipe_clip]
    4: [all]
  qc_sample_ratio: 0.1
model:
  backbone: wide_resnet50_2
  layers: [layer2, layer3]
  coreset_ratio: 0.1
  neighborhood_size: 3
  use_faiss: true
aggregation:
  strategy: federated_coreset
  global_bank_size: 10000
  weighted_by_samples: true
  oversample_factor: 2.0
preprocessing:
  resize_small: [400, 400]  # width, height; these two apply to AutoVI's objects
  resize_large: [1000, 750]
  normalize_mean: [0.485, 0.456, 0.406]
  normalize_std: [0.229, 0.224, 0.225]
training:
  batch_size: 32
  num_workers: 4
inference:
  num_neighbors: 1
output:
  dir: outputs/federated/category_based
  save_memory_bank: true
  save_client_stats: true
