#!/bin/sh
# The detector audit of docs/results.md: bottle_audit.sh DATA OUT [models|audit]
set -e
data=$1 out=$2
fit() {
    name=$1 && shift
    fedrobust simulate --config fedavg_iid_config --data_root "$data" --categories bottle --output_dir "$out/$name" \
        --set model.backbone=resnet18 "preprocessing.size=[160, 160]" aggregation.global_bank_size=2000 \
        training.ray_workers=0 "$@"
}
if [ "$3" != audit ]; then
    fit pooled federated.num_clients=1
    fit federated
    fit robust aggregation.strategy=robust
    fit gaussian model.detector=gaussian
    fit private differential_privacy.epsilon=5
fi
if [ "$3" != models ]; then
    fedrobust audit detector --data_root "$data" --output_dir "$out/audit" \
        --names pooled federated robust gaussian private \
        --model "$out/pooled/bottle" "$out/federated/bottle" "$out/robust/bottle/sites/0" \
        "$out/gaussian/bottle" "$out/private/bottle" \
        --set adversarial.images=40 explanations.images=20
fi
