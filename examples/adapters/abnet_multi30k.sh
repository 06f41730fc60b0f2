#!/usr/bin/env bash
# AB-Net on Multi30k de-en at CPU scale, compared with two Transformers trained from scratch on the same tokens:
# one decodes with mask-predict, and the other autoregressively. Rerun it to resume.
#
#   abnet_multi30k.sh RAW OUT [extra flags for fairseq-train, which override those below]
#
# RAW is the output of prepare_multi30k.sh. SYSTEMS selects among the three, so that they can run in parallel.
set -euo pipefail
raw_directory=${1:?usage: abnet_multi30k.sh RAW OUT [flags for fairseq-train]}
output_directory=${2:?usage: abnet_multi30k.sh RAW OUT [flags for fairseq-train]}
shift 2
: "${SOURCE_BERT:=google-bert/bert-base-german-cased}"
: "${TARGET_BERT:=google-bert/bert-base-uncased}"
: "${SYSTEMS:=abnet mask-predict left-to-right}"
: "${UPDATES:=4000}"
: "${SPLIT:=test}"
bert_flags=(--bert-model-name "$SOURCE_BERT" --decoder-bert-model-name "$TARGET_BERT")
size_flags=(--encoder-layers 3 --decoder-layers 3 --encoder-embed-dim 256 --decoder-embed-dim 256
  --share-decoder-input-output-embed --encoder-normalize-before --decoder-normalize-before)

if [[ ! -f $output_directory/data-bin/manifest.json ]]; then
  fairseq-preprocess --lang-pairs de-en "${bert_flags[@]}" \
    --trainpref "$raw_directory/train" --validpref "$raw_directory/valid" --testpref "$raw_directory/test" \
    --destdir "$output_directory/data-bin"
fi

score_system() {
  local system=$1 label=$2
  shift 2
  local prefix=$output_directory/$system/$SPLIT.${label// /-}
  fairseq-generate "$output_directory/data-bin" --path "$output_directory/$system/checkpoint_last.pt" \
    --gen-subset "$SPLIT" --scoring sacrebleu --ignore-case "$@" > "$prefix.log"
  grep '^T-' "$prefix.log" | cut -f 2 > "$prefix.reference"
  grep '^D-' "$prefix.log" | cut -f 3 > "$prefix.translation"
  chrf=$(fairseq-score --sys "$prefix.translation" --ref "$prefix.reference" --scoring chrf --ignore-case | tail -n 1)
  echo "$system, $label: $(sed -n 's/^Generate.*: //p' "$prefix.log"); $chrf"
}

for system in $SYSTEMS; do
  case $system in
    abnet) system_flags=("${bert_flags[@]}" --arch transformer_nat_ymask_bert_two_adapter_deep_small
      --adapter-dimension 512 --decoder-normalize-before --bert-dropout 0 --lr 0.00035) ;;
    mask-predict) system_flags=(--arch mask_predict_transformer_iwslt_de_en "${size_flags[@]}" --lr 0.0008) ;;
    left-to-right) system_flags=(--arch transformer_iwslt_de_en "${size_flags[@]}"
      --criterion label_smoothed_cross_entropy --lr 0.001) ;;
    *) echo "SYSTEMS has the unknown value $system; expected abnet, mask-predict or left-to-right" >&2 && exit 1 ;;
  esac
  fairseq-train "$output_directory/data-bin" --label-smoothing 0.1 --dropout 0 --adam-betas 0.9,0.98 --clip-norm 1 \
    --lr-scheduler polynomial_decay --warmup-updates $((UPDATES / 20)) --max-update "$UPDATES" \
    --max-tokens 500 --required-batch-size-multiple 1 --max-tokens-valid 2000 --no-epoch-checkpoints \
    --save-dir "$output_directory/$system" "${system_flags[@]}" "$@" >&2
  if [[ $system == left-to-right ]]; then
    score_system "$system" "beam 5" --beam 5
  else
    for pass_count in 1 4 10; do
      score_system "$system" "$pass_count passes" --beam 4 --lenpen 1.1 --mask-pred-iter "$pass_count"
    done
  fi
done
