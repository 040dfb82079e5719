# The best settings, for any data. Give --data_root, or data.manifest. Each plant's NG images teach all plants.
model:
  detector: head
  lessons_only: true  # no row of a bank and no score leaves a site
  backbone: dinov2_small
  blocks: [3, 6, 8]
  precision: int8
aggregation:
  strategy: robust
  global_bank_size: 3000
output:
  dir: outputs/recommended
