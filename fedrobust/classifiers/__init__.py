"""Image classifiers to audit. The four CIFAR-10 ResNets are factories for `fedrobust audit classifier --model`."""

from fedrobust.classifiers.networks import resnet20, resnet32, resnet44, resnet56

__all__ = ["resnet20", "resnet32", "resnet44", "resnet56"]
