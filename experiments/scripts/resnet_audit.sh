#!/bin/sh
# The DAR of four CIFAR-10 ResNets in docs/results.md: resnet_audit.sh CIFAR OUT
set -e
for depth in 20 32 44 56; do
    models="$models fedrobust.classifiers:resnet$depth"
done
fedrobust audit classifier --model $models --weights "$1"/resnet[0-9][0-9].safetensors --data "$1/cifar10_test.npz" \
    --names ResNet-20 ResNet-32 ResNet-44 ResNet-56 --output_dir "$2" --parts dar uncertainty --severity 1 3 5 \
    --set dar.novel="$1/cifar100_test.npz" shifts.images=100 adversarial.images=100 adversarial.attacks=autoattack
