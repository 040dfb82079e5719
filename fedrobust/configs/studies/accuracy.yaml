# The accuracy table of docs/results.md. Needs bottle (MVTec AD) and commutator (KolektorSDD) in --data_root.
output:
  dir: outputs/accuracy
study:
  title: Federated, pooled and alone, at the default settings
  seeds: [1, 2, 3, 4, 5]
  grids:
    - category: [bottle]
      model.backbone: [resnet18]
      strategy: [federated_coreset, fedavg, coordinate_median]
    - category: [commutator]
    - category: [bottle]
      model.backbone: [resnet18]
      federated.num_clients: [10]
      defence:
        coordinate_median: {aggregation.strategy: coordinate_median}
        fedavg + zscore: {aggregation.strategy: fedavg, aggregation.client_scoring: zscore}
      attack: [none, scaling, noise, sign_flip]
      fraction: [0.3]
