# Centralized PatchCore: one site that holds all images.
seed: 42
model:
  backbone: wide_resnet50_2
  layers: [layer2, layer3]
  coreset_percentage: 0.1
  neighborhood_size: 3
  use_faiss: true
  max_memory_samples: null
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
  anomaly_threshold: null
