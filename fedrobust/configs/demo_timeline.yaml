# Generated plates over five steps. Every site is dealt two stains, and none knows of them until a step says so.
data:
  synthetic: {train_images: 150, test_images: 48}
  defects_per_site: 2
  teaching_folders: [stain]
federated:
  num_clients: 5
model:
  detector: lessons
  backbone: resnet18
preprocessing:
  size: [128, 128]
aggregation:
  strategy: robust
  global_bank_size: 500
attack:
  type: reverse_lesson
  planted_share: 0.1
timeline:
  - {}
  - defects: {0: stain, 1: stain}
  - {join: 4, offline: 1}
  - {hostile: 3}
  - leave: 3
output:
  dir: outputs/demo_timeline
