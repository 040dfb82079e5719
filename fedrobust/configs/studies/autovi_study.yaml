# The documented comparison on AutoVI (doi:10.5281/zenodo.10459003), given as --data_root. It wants a GPU.
# The centralized baseline comes with every cell.
model:
  backbone: wide_resnet50_2
preprocessing:
  resize_small: [400, 400]
  resize_large: [1000, 750]
output:
  dir: outputs/autovi_study
study:
  title: AutoVI
  seeds: [0, 1, 2]
  cache_gb: 100  # one large object's features are about 60 GB
  grids:
    - partition: [iid, category]
    - epsilon: [1, 5, 10]
    - strategy: [federated_coreset, robust]
      attack: [none, scaling, plant_defects]
