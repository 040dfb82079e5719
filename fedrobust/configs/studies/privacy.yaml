# The privacy table of docs/results.md. Needs bottle and commutator in --data_root.
aggregation:
  global_bank_size: 2000
output:
  dir: outputs/privacy
study:
  title: What privacy costs
  seeds: [1, 2, 3, 4, 5]
  grids:
    - category: [bottle]
      model.backbone: [resnet18]
      epsilon: [none, 5]
      differential_privacy.unit: [image, patch]
    - category: [bottle]
      epsilon: [none, 1]
      trust: &trust
        shared: {differential_privacy.noise: shared}
        shared, 1 dropout, 1 colluder:
          {differential_privacy.noise: shared, differential_privacy.dropouts: 1, differential_privacy.colluders: 1}
    - category: [commutator]
      epsilon: [none, 5]
      trust: *trust
    - category: [commutator]
      epsilon: [1, 5, 10]
    - category: [bottle, commutator]  # the private runs' kind of model, with no noise
      detector: [gaussian]
    - category: [bottle]
      model.backbone: [resnet18]
      detector: [gaussian]
