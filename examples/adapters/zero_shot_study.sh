#!/usr/bin/env bash
# Unseen directions on Multi30k: a parent and its adapters see only the pairs with English, and are tested on all 12.
# An interrupted stage resumes, and a finished stage is skipped.
#
#   zero_shot_study.sh RAW OUT [extra flags for fairseq-train, which override those below]
#
# RAW is the output of prepare_multi30k.sh. STAGES selects the stages, which can run in parallel once the parent
# is trained. SPLIT=valid scores the validation sets, on which any setting must be chosen.
#
# The corpus is parallel in all its languages, so its training lines are divided. The first part is paired with English.
# The rest is partitioned into monolingual data for the other languages, whose translations training never sees.
# Only the system `multiway`, the paper's other setting, pairs languages other than English.
set -euo pipefail
raw_directory=${1:?usage: zero_shot_study.sh RAW OUT [flags for fairseq-train]}
output_directory=${2:?usage: zero_shot_study.sh RAW OUT [flags for fairseq-train]}
shift 2
extra_flags=("$@")
: "${STAGES:=data schemes bare parent remedies choose control bilingual plain recipe multiway evaluate new-language}"
: "${OTHERS:=de fr cs}" # the last is also added to a parent that lacks it
: "${OWN_LINES:=3000}"  # monolingual lines per language in OTHERS
: "${VOCABULARY:=8000}"
: "${SCHEME_UPDATES:=3000}"
: "${PARENT_UPDATES:=20000}"
: "${REMEDY_UPDATES:=1500}"
: "${ADAPTER_UPDATES:=5000}"
: "${BOTTLENECK:=256}"
: "${SPLIT:=test}"

read -ra languages <<< "$OTHERS"
new_language=${languages[-1]}

join_with_commas() {
  local IFS=,
  echo "$*"
}
# list_english_pairs LANGUAGE...: both directions between English and every LANGUAGE.
list_english_pairs() {
  local language pairs=()
  for language in "$@"; do pairs+=("$language-en" "en-$language"); done
  join_with_commas "${pairs[@]}"
}
# list_all_pairs LANGUAGE...: all directions between two different languages.
list_all_pairs() {
  local source target pairs=()
  for source in "$@"; do
    for target in "$@"; do
      if [[ $source != "$target" ]]; then pairs+=("$source-$target"); fi
    done
  done
  join_with_commas "${pairs[@]}"
}
build_denoising_flags() { echo "--denoise $(join_with_commas "$@") --denoise-rate 0.5 --sampling-method uniform"; }
trained_pairs=$(list_english_pairs "${languages[@]}")
unseen_pairs=$(list_all_pairs "${languages[@]}")

model_flags=(--task translation_multi_simple_epoch --arch transformer --share-all-embeddings
  --encoder-layers 3 --decoder-layers 3 --encoder-embed-dim 128 --encoder-ffn-embed-dim 512
  --encoder-attention-heads 4 --decoder-attention-heads 4 --encoder-normalize-before --decoder-normalize-before)
declare -A scheme_flags=(
  [target-in-source]="--encoder-langtok tgt"
  [target-in-both]="--encoder-langtok tgt --decoder-langtok"
  [source-and-target]="--encoder-langtok src --decoder-langtok"
)
declare -A method_flags=(
  [none]=""
  [dropout]="--adapter-dropout 0.2"
  [denoising]=$(build_denoising_flags en "${languages[@]}")
  [backtranslation]="--backtranslate $unseen_pairs --backtranslate-via en --sampling-method uniform"
  [distillation]="--distil $unseen_pairs --sampling-method uniform"
  [both]="--backtranslate $unseen_pairs --backtranslate-via en --distil $unseen_pairs --sampling-method uniform"
)
greedy_flags=(--beam 1 --int8 --max-len-a 2 --max-len-b 10)

# train_system NAME DATA UPDATES LR [flags]: the learning rate decays to zero, so the last checkpoint is the one to use.
train_system() {
  [[ ! -f $output_directory/$1/finished.pt ]] || return 0
  fairseq-train "$output_directory/$2" --save-dir "$output_directory/$1" --max-update "$3" --lr "$4" \
    --lr-scheduler polynomial_decay --warmup-updates $(($3 / 10)) --adam-betas 0.9,0.98 --clip-norm 1 \
    --max-tokens 1500 --dropout 0.1 --criterion label_smoothed_cross_entropy --label-smoothing 0.1 \
    --no-epoch-checkpoints --save-interval-updates 2000 --keep-interval-updates 1 "${@:5}" "${extra_flags[@]}" >&2
  ln -f "$output_directory/$1/checkpoint_last.pt" "$output_directory/$1/finished.pt"
}
# This file does not exist until the run finishes, so a stage that depends on an unfinished run fails.
get_checkpoint_path() { echo "$output_directory/$1/finished.pt"; }
train_from_parent() {
  train_system "$1" data-bin "$ADAPTER_UPDATES" "$2" --finetune-from-model "$(get_checkpoint_path parent)" \
    --lang-pairs "$trained_pairs" "${@:3}"
}
train_adapters() { train_from_parent "$1" 0.003 --finetune --adapter-latent-size "$BOTTLENECK" "${@:2}"; }
# evaluate_systems NAME 'RUNS' [flags]
evaluate_systems() {
  local systems=()
  for run in $2; do systems+=(--system "$run" "$(get_checkpoint_path "$run")"); done
  [[ -f $output_directory/results/$1.$SPLIT/heat-map.png ]] ||
    fairseq-evaluate --testpref "$raw_directory/$SPLIT" \
      --results-path "$output_directory/results/$1.$SPLIT" "${systems[@]}" "${@:3}" > /dev/null
  cat "$output_directory/results/$1.$SPLIT/tables.md"
}
# preprocess_pairs NAME PAIRS [flags]
preprocess_pairs() {
  [[ -f $output_directory/$1/manifest.json ]] ||
    fairseq-preprocess --lang-pairs "$2" --trainpref "$output_directory/text/train" \
      --validpref "$raw_directory/valid" --destdir "$output_directory/$1" "${@:3}" >&2
}

run_stage_data() {
  local parallel_line_count=$(($(wc -l < "$raw_directory/train.en") - OWN_LINES * ${#languages[@]}))
  local first_line=$((parallel_line_count + 1)) monolingual_pairs=()
  mkdir -p "$output_directory/text" "$output_directory/multiway-text"
  for language in en "${languages[@]}"; do
    head -n "$parallel_line_count" "$raw_directory/train.$language" > "$output_directory/multiway-text/train.$language"
  done
  for language in "${languages[@]}"; do
    for side in "$language" en; do
      cp "$output_directory/multiway-text/train.$side" "$output_directory/text/train.$language-en.$side"
    done
    sed -n "$first_line,$((first_line + OWN_LINES - 1))p" "$raw_directory/train.$language" \
      > "$output_directory/text/train.$language-$language.$language"
    first_line=$((first_line + OWN_LINES))
    monolingual_pairs+=("$language-$language")
  done
  preprocess_pairs data-bin "$trained_pairs,$unseen_pairs,$(join_with_commas "${monolingual_pairs[@]}")" \
    --vocab-size "$VOCABULARY"
}

# One short run per language-token scheme. The highest mean validation BLEU selects the scheme.
run_stage_schemes() {
  for scheme in "${!scheme_flags[@]}"; do
    train_system "$scheme" data-bin "$SCHEME_UPDATES" 0.003 "${model_flags[@]}" \
      --lang-pairs "$trained_pairs" ${scheme_flags[$scheme]}
  done
  SPLIT=valid evaluate_systems schemes "${!scheme_flags[*]}" "${greedy_flags[@]}"
}
select_best_scheme() {
  python3 -c 'import json, sys
results = json.load(open(sys.argv[1]))
groups = results["summary"].values()
print(max(results["systems"], key=lambda name: sum(group[name]["bleu"] for group in groups)))' \
    "$output_directory/results/schemes.valid/results.json"
}

run_stage_bare() {
  local scheme=${SCHEME:-$(select_best_scheme)}
  train_system bare data-bin "$PARENT_UPDATES" 0.003 "${model_flags[@]}" \
    --lang-pairs "$trained_pairs" ${scheme_flags[$scheme]}
}
# The bare parent cannot translate unseen pairs, so the baseline is a parent that is also trained with denoising.
run_stage_parent() {
  train_system parent data-bin $((PARENT_UPDATES * 3 / 10)) 0.002 \
    --finetune-from-model "$(get_checkpoint_path bare)" $(build_denoising_flags en "${languages[@]}")
}

# One short run per zero-shot method, or per method in REMEDIES. `choose` scores them on the validation sets.
run_stage_remedies() {
  for name in ${REMEDIES:-${!method_flags[@]}}; do
    ADAPTER_UPDATES=$REMEDY_UPDATES BOTTLENECK=64 train_adapters "$name" ${method_flags[$name]}
  done
}
run_stage_choose() {
  SPLIT=valid evaluate_systems remedies "parent ${!method_flags[*]}" --pivot en "${greedy_flags[@]}"
}

run_stage_control() { train_from_parent control 0.0005 $(build_denoising_flags en "${languages[@]}"); }
run_stage_bilingual() { train_adapters bilingual --adapter-kind pair; }
run_stage_plain() { train_adapters plain; }
# The best method. Monolingual data is also back-translated into English, which adds data for the trained directions.
run_stage_recipe() {
  train_adapters recipe ${method_flags[both]} \
    --backtranslate "$(join_with_commas "${languages[@]/#/en-}"),$unseen_pairs"
}

run_stage_multiway() {
  preprocess_pairs multiway-bin "$trained_pairs,$unseen_pairs" --pretrained "$(get_checkpoint_path parent)" \
    --trainpref "$output_directory/multiway-text/train"
  train_system multiway multiway-bin "$ADAPTER_UPDATES" 0.003 --finetune \
    --finetune-from-model "$(get_checkpoint_path parent)" \
    --lang-pairs "$trained_pairs,$unseen_pairs" --adapter-latent-size "$BOTTLENECK"
}

run_stage_evaluate() {
  evaluate_systems systems "parent bare control bilingual plain recipe multiway" --pivot en \
    --pivot-systems parent bare recipe --baselines parent control parent-via-en
}

run_stage_new-language() {
  local base_pairs scheme=${SCHEME:-$(select_best_scheme)}
  local base_languages=("${languages[@]::${#languages[@]}-1}")
  base_pairs=$(list_english_pairs "${base_languages[@]}")
  preprocess_pairs without-bin "$base_pairs" --vocab-size $((VOCABULARY * 3 / 4))
  train_system without without-bin $((PARENT_UPDATES / 4)) 0.003 "${model_flags[@]}" \
    --lang-pairs "$base_pairs" ${scheme_flags[$scheme]} $(build_denoising_flags en "${base_languages[@]}")
  preprocess_pairs added-bin "$new_language-en,en-$new_language" --pretrained "$(get_checkpoint_path without)" \
    --new-langs "$new_language" --vocab-size $((VOCABULARY / 2))
  train_system added added-bin $((ADAPTER_UPDATES * 2 / 5)) 0.003 --finetune \
    --finetune-from-model "$(get_checkpoint_path without)" $(build_denoising_flags "$new_language")
  evaluate_systems new-language "added without" --pivot en \
    --lang-pairs "$new_language-en,en-$new_language,$new_language-${languages[0]},${languages[0]}-en"
}

for stage in $STAGES; do
  declare -F "run_stage_$stage" > /dev/null || { echo "STAGES has the unknown value $stage" >&2 && exit 1; }
  echo "stage $stage" >&2
  "run_stage_$stage"
done
