#!/bin/sh
# The study of recipes and robustness measures in docs/results.md: recipe_study.sh CIFAR OUT [models|audit]
set -e
data=$1 out=$2
if [ "$3" != audit ]; then
    for model in mlp:16 convnet:16 resnet18:6; do
        for recipe in baseline noise adversarial pixmix regmixup; do
            fedrobust train --data "$data/cifar10_train.npz" --architecture "${model%:*}" --width "${model#*:}" \
                --recipe $recipe --epochs 12 --output_dir "$out/models/${model%:*}_$recipe"
        done
    done
fi
if [ "$3" != models ]; then
    fedrobust audit classifier --model "$out"/models/* --data "$data/cifar10_test.npz" --output_dir "$out/audit" \
        --train_data "$data/cifar10_train.npz" --parts shifts adversarial measures --severity 1 3 5 \
        --epsilons 4/255 --set shifts.images=300 adversarial.images=200 adversarial.attacks=apgd adversarial.steps=20 \
        adversarial.restarts=0
fi
