#!/bin/sh
# The study of recipes and robustness measures in docs/results.md: recipe_study.sh CIFAR OUT [models|audit]
set -e
data=$1 out=$2
if [ "$3" != audit ]; then
    # The norm bounds need models that fit their training images, so the task is small: four classes, of 50 images each.
    mkdir -p "$out"
    python - "$data" "$out" <<'END'
import sys
import numpy as np

for part, most in (("train", 50), ("test", None)):
    whole = np.load(f"{sys.argv[1]}/cifar10_{part}.npz")
    kept = np.concatenate([np.flatnonzero(whole["labels"] == label)[:most] for label in range(4)])
    np.savez(f"{sys.argv[2]}/{part}.npz", images=whole["images"][kept], labels=whole["labels"][kept])
END
    for model in mlp:32 convnet:16 resnet18:6; do
        for recipe in baseline noise adversarial pixmix regmixup; do
            fedrobust train --data "$out/train.npz" --architecture "${model%:*}" --width "${model#*:}" \
                --recipe $recipe --epochs 150 --batch_size 32 --output_dir "$out/models/${model%:*}_$recipe"
        done
    done
fi
if [ "$3" != models ]; then
    fedrobust audit classifier --model "$out"/models/* --data "$out/test.npz" --output_dir "$out/audit" \
        --train_data "$out/train.npz" --parts shifts adversarial measures --severity 1 3 5 \
        --epsilons 4/255 --set shifts.images=300 adversarial.images=200 adversarial.attacks=apgd adversarial.steps=20 \
        adversarial.restarts=0
fi
