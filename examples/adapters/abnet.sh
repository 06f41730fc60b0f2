#!/usr/bin/env bash
# AB-Net on IWSLT14 de-en with the paper's settings (Guo et al. 2020), from raw text to BLEU and chrF.
# Rerun it to resume.
#
#   abnet.sh RAW OUT [extra flags for fairseq-train, which override those below]
#
# RAW is the output of prepare_iwslt14.sh, or holds {train,valid,test}.{de,en}.
set -euo pipefail
raw_directory=${1:?usage: abnet.sh RAW OUT [flags for fairseq-train]}
output_directory=${2:?usage: abnet.sh RAW OUT [flags for fairseq-train]}
shift 2
: "${SOURCE_BERT:=google-bert/bert-base-german-cased}"
: "${TARGET_BERT:=google-bert/bert-base-uncased}"
: "${AVERAGED:=10}" # the last epochs whose checkpoints are averaged
bert_flags=(--bert-model-name "$SOURCE_BERT" --decoder-bert-model-name "$TARGET_BERT")

if [[ ! -f $output_directory/data-bin/manifest.json ]]; then
  fairseq-preprocess --lang-pairs de-en "${bert_flags[@]}" \
    --trainpref "$raw_directory/train" --validpref "$raw_directory/valid" --testpref "$raw_directory/test" \
    --destdir "$output_directory/data-bin"
fi

fairseq-train "$output_directory/data-bin" "${bert_flags[@]}" --task bert_xymasked_wp_seq2seq \
  --arch transformer_nat_ymask_bert_two_adapter_deep_small --adapter-dimension 512 \
  --criterion label_smoothed_length_cross_entropy --label-smoothing 0.1 \
  --optimizer adam --adam-betas '(0.9, 0.98)' --lr 0.0005 --lr-scheduler inverse_sqrt --warmup-updates 4000 \
  --warmup-init-lr 1e-07 --max-tokens 2000 --update-freq 2 --max-update 200000 \
  --keep-last-epochs "$AVERAGED" --save-dir "$output_directory/checkpoints" "$@"

python3 -m fairseq.cli average_checkpoints --inputs "$output_directory/checkpoints" \
  --num-epoch-checkpoints "$AVERAGED" --output "$output_directory/mean.pt" --overwrite

for pass_count in 1 4 10; do
  prefix=$output_directory/test.$pass_count
  fairseq-generate "$output_directory/data-bin" --path "$output_directory/mean.pt" --beam 4 --lenpen 1.1 \
    --mask-pred-iter "$pass_count" --scoring sacrebleu --ignore-case > "$prefix.log"
  grep '^T-' "$prefix.log" | cut -f 2 > "$prefix.reference"
  grep '^D-' "$prefix.log" | cut -f 3 > "$prefix.translation"
  chrf=$(fairseq-score --sys "$prefix.translation" --ref "$prefix.reference" --scoring chrf --ignore-case | tail -n 1)
  echo "at most $pass_count passes: $(sed -n 's/^Generate.*: //p' "$prefix.log"); $chrf"
done
