#!/usr/bin/env bash
# recipe.sh on the GPUs of one node: CUDA_VISIBLE_DEVICES=4,5 multi_gpu.sh RAW OUT [extra flags for fairseq-train]
#
# fairseq-train uses every visible GPU by default. This only lowers --update-freq to match, so that an update keeps
# the 16 batches per pair that it had in the original recipe, on two GPUs.
set -euo pipefail
raw_directory=${1:?usage: multi_gpu.sh RAW OUT [flags for fairseq-train]}
output_directory=${2:?usage: multi_gpu.sh RAW OUT [flags for fairseq-train]}
shift 2
if [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then
  IFS=, read -ra gpus <<< "$CUDA_VISIBLE_DEVICES"
else
  mapfile -t gpus < <(nvidia-smi --list-gpus)
fi
((${#gpus[@]})) || { echo "multi_gpu.sh: no GPU is visible" >&2; exit 1; }
update_frequency=$(((15 + ${#gpus[@]}) / ${#gpus[@]}))
exec bash "$(dirname "${BASH_SOURCE[0]}")/recipe.sh" "$raw_directory" "$output_directory" \
  --update-freq "$update_frequency" "$@"
