# PatchCore-1% as Roth et al. (CVPR 2022) ran it: one site, torchvision's WideResNet-50, and the middle of each image.
federated:
  num_clients: 1
model:
  backbone: wide_resnet50_2.tv_in1k
  layers: [layer2, layer3]
  neighborhood_size: 3
  coreset_ratio: 0.00766  # of the 1,024 patches of an image, which is 1% of the 784 within the crop
preprocessing:
  size: [256, 256]
  center_crop: [224, 224]
data:
  check_labels: false
output:
  dir: outputs/patchcore_paper
