# A few real plants, each with folders such as OK and NG. Give --data_root, or data.manifest.
model:
  backbone: dinov2_small
aggregation:
  strategy: robust
  global_bank_size: 3000
output:
  dir: outputs/plants
