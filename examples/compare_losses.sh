#!/usr/bin/env bash
# Does the sequence-aware loss help? Three seeds of it and of the plain loss, at equal compute.
# Usage: compare_losses.sh DATA [more flags for training]
set -euo pipefail
data=$1 && shift
steps=${STEPS:-1000}

for seed in ${SEEDS:-0 1 2}; do
    # A sequence-aware step passes each image through the network twice, so the plain loss gets
    # twice the images.
    for recipe in "plain 0 32" "sequence 1 16"; do
        read -r name lamda batch <<<"$recipe"
        run="runs/compare/$name-$seed"
        seqaware-ddpm-train --data "$data" --run-dir "$run" --seed "$seed" --max-steps "$steps" \
            --num-consecutive-steps 2 --lamda "$lamda" --global-batch-size "$batch" "$@"
        for sampling_steps in ${SAMPLING_STEPS:-5 50}; do
            seqaware-ddpm-eval "$run" --steps "$sampling_steps" --no-copies
        done
    done
done
gencore report runs/compare/*/ --out runs/compare/table.md
cat runs/compare/table.md
