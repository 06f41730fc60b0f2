#!/usr/bin/env bash
# The monolingual-adapter recipe, from raw text to a table of scores. Rerun it to resume.
#
#   recipe.sh RAW OUT [extra flags for all the training runs, which override the shared ones below]
#
# RAW contains {train,valid,test}.PAIR.LANG or {train,valid,test}.LANG. The variables below are read from the
# environment. They set the length of the runs, instead of --max-epoch or --max-update.
set -euo pipefail
raw_directory=${1:?usage: recipe.sh RAW OUT [flags for fairseq-train]}
output_directory=${2:?usage: recipe.sh RAW OUT [flags for fairseq-train]}
shift 2
: "${PAIRS:=de-en,fa-en}"
: "${TEST_PAIRS:=$PAIRS}" # these may include directions that are never trained
: "${PARENT_EPOCHS:=45}"
: "${TOTAL_EPOCHS:=60}"   # includes PARENT_EPOCHS
: "${PREPROCESS_FLAGS:=--vocab-size 8000}"
: "${CONTROL:=yes}"       # also continue full training of the parent until TOTAL_EPOCHS

# shellcheck disable=SC2206  # a list of flags
preprocess_flags=(
  --lang-pairs "$PAIRS,$TEST_PAIRS" $PREPROCESS_FLAGS
  --trainpref "$raw_directory/train" --validpref "$raw_directory/valid" --testpref "$raw_directory/test"
  --destdir "$output_directory/data-bin"
)
if [[ ! -f $output_directory/preprocess-flags ]]; then
  fairseq-preprocess "${preprocess_flags[@]}"
  echo "${preprocess_flags[*]}" > "$output_directory/preprocess-flags"
elif [[ $(< "$output_directory/preprocess-flags") != "${preprocess_flags[*]}" ]]; then
  echo "recipe.sh: the preprocessing flags differ from $output_directory/preprocess-flags; choose another OUT" >&2
  exit 1
fi

# The decoder is shared, so with several target languages it needs a language token, unless a flag already gives one.
language_token_flags=()
target_count=$(tr , '\n' <<< "$PAIRS" | sed -E 's/ //g; /^$/d; s/.*[-:]//' | sort -u | wc -l)
if ((target_count > 1)) && [[ ! " $* " =~ \ --(decoder-langtok|encoder-langtok[\ =]tgt)\  ]]; then
  language_token_flags=(--decoder-langtok)
fi

flags=(
  --task multilingual_translation --lang-pairs "$PAIRS" "${language_token_flags[@]}"
  --arch multilingual_transformer_iwslt_de_en --share-decoders --share-decoder-input-output-embed
  --optimizer adam --adam-betas '(0.9, 0.98)' --weight-decay 0.0001
  --lr 0.0005 --lr-scheduler inverse_sqrt --warmup-updates 4000 --warmup-init-lr 1e-07
  --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --dropout 0.3
  --max-tokens 4000 --update-freq 8 --no-epoch-checkpoints "$@"
)
train_system() {
  local name=$1
  shift
  fairseq-train "$output_directory/data-bin" "${flags[@]}" --save-dir "$output_directory/$name" \
    --tensorboard-logdir "$output_directory/logs/$name" "$@"
}

train_system parent --max-epoch "$PARENT_EPOCHS"
train_system adapted --finetune --restore-file "$output_directory/parent/checkpoint_best.pt" --max-epoch "$TOTAL_EPOCHS"
systems=(parent adapted)
if [[ $CONTROL == yes ]]; then
  train_system control --restore-file "$output_directory/parent/checkpoint_best.pt" --max-epoch "$TOTAL_EPOCHS"
  systems+=(control)
fi

bash "$(dirname "${BASH_SOURCE[0]}")/evaluate.sh" "$output_directory" "$PAIRS" "$TEST_PAIRS" "${systems[@]}"
