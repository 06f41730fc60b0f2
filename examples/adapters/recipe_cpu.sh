#!/usr/bin/env bash
# recipe.sh, scaled to an hour on two cores: a fifth of the parameters, small updates and a short warm-up.
# To converge in so few updates, it also uses less dropout and a higher learning rate.
#
#   recipe_cpu.sh RAW OUT [extra flags for fairseq-train]
set -euo pipefail
raw_directory=${1:?usage: recipe_cpu.sh RAW OUT [flags for fairseq-train]}
output_directory=${2:?usage: recipe_cpu.sh RAW OUT [flags for fairseq-train]}
shift 2
export PARENT_EPOCHS=${PARENT_EPOCHS:-5} TOTAL_EPOCHS=${TOTAL_EPOCHS:-7}
# Lower case throughout, because the usual IWSLT14 text is already lowercased.
export PREPROCESS_FLAGS=${PREPROCESS_FLAGS:---vocab-size 8000 --lowercase}

exec bash "$(dirname "${BASH_SOURCE[0]}")/recipe.sh" "$raw_directory" "$output_directory" \
  --encoder-layers 3 --encoder-embed-dim 256 --encoder-ffn-embed-dim 512 \
  --decoder-layers 3 --decoder-embed-dim 256 --decoder-ffn-embed-dim 512 \
  --max-tokens 2000 --update-freq 1 --warmup-updates 1000 --lr 0.0015 --dropout 0.1 "$@"
