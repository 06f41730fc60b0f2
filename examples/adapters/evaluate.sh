#!/usr/bin/env bash
# Translate the test sets with the best checkpoint of every system, and print BLEU, brevity penalty (BP) and chrF.
#
#   evaluate.sh OUT TRAINED_PAIRS TEST_PAIRS SYSTEM...
#
# Reads OUT/data-bin and OUT/SYSTEM, and writes the translations to OUT/results/SYSTEM.
# Unlike fairseq-evaluate, this translates the binarized test sets, and does not need the extra `evaluate`.
set -euo pipefail
output_directory=${1:?usage: evaluate.sh OUT TRAINED_PAIRS TEST_PAIRS SYSTEM...}
trained_pairs=,${2//:/-},
IFS=, read -ra test_pairs <<< "$3"
shift 3
systems=("$@")
thread_count=$(($(getconf _NPROCESSORS_ONLN) / ${#systems[@]}))

# translate_pair PAIR: the systems run in parallel, because start-up dominates the time on a small test set.
translate_pair() {
  local pair=$1 system pid pids=()
  for system in "${systems[@]}"; do
    mkdir -p "$output_directory/results/$system"
    OMP_NUM_THREADS=$((thread_count > 1 ? thread_count : 1)) fairseq-generate "$output_directory/data-bin" \
      --lang-pairs "$pair" --path "$output_directory/$system/checkpoint_best.pt" --batch-size 128 --beam 5 \
      --scoring sacrebleu --no-progress-bar --skip-invalid-size-inputs-valid-test \
      > "$output_directory/results/$system/${pair/:/-}.log" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid"; done
}

# score_translations PREFIX: extract the text from PREFIX.log, and write its chrF to PREFIX.chrf.
score_translations() {
  local prefix=$1 case_flags=()
  grep '^S-' "$prefix.log" | cut -f 2 > "$prefix.source"
  grep '^T-' "$prefix.log" | cut -f 2 > "$prefix.reference"
  grep '^D-' "$prefix.log" | cut -f 3 > "$prefix.translation"
  if grep -q '| INFO |.*case:lc' "$prefix.log"; then case_flags=(--ignore-case); fi
  fairseq-score --sys "$prefix.translation" --ref "$prefix.reference" --scoring chrf "${case_flags[@]}" > "$prefix.chrf"
}

# print_row PAIR KIND
print_row() {
  local system prefix bleu brevity_penalty
  printf '%-11s %-10s' "$1" "$2"
  for system in "${systems[@]}"; do
    prefix=$output_directory/results/$system/$1
    read -r bleu brevity_penalty \
      < <(sed -n 's/^Generate.*: BLEU = \([0-9.]*\) .*BP = \([0-9.]*\) .*/\1 \2/p' "$prefix.log")
    printf '| %6s %5s %6s ' "$bleu" "$brevity_penalty" "$(sed -n 's/^chrF2 = //p' "$prefix.chrf")"
  done
  echo
}

# Background jobs ignore SIGINT, and would keep running after another job fails.
trap 'jobs -pr | xargs -r kill' EXIT
trained_directions=() zero_shot_directions=()
for pair in "${test_pairs[@]}"; do
  direction=${pair/:/-}
  echo "translating $direction" >&2
  translate_pair "$pair"
  for system in "${systems[@]}"; do score_translations "$output_directory/results/$system/$direction"; done
  if [[ $trained_pairs == *",$direction,"* ]]; then
    trained_directions+=("$direction")
  else
    zero_shot_directions+=("$direction")
  fi
done

printf '\n%-22s' ''
printf '| %-20s' "${systems[@]}"
printf '\n%-22s' direction
for _ in "${systems[@]}"; do printf '| %6s %5s %6s ' BLEU BP chrF; done
echo
for direction in "${trained_directions[@]}"; do print_row "$direction" trained; done
for direction in "${zero_shot_directions[@]}"; do print_row "$direction" zero-shot; done
echo
# The BLEU and chrF signatures of the table's last cell.
last_prefix=$output_directory/results/$system/$direction
sed -n 's/.*| INFO |.*references: //p' "$last_prefix.log"
head -n 1 "$last_prefix.chrf"
