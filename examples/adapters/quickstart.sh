#!/usr/bin/env bash
# The full pipeline in a few minutes on a CPU: install, preprocess, train a small parent and adapters, and compare them.
#
#   quickstart.sh              on synthetic English, German, French and Persian
#   quickstart.sh DIRECTORY    on your parallel files: train.de and train.en, or train.de-en.de and train.de-en.en
#
# Everything is written to $OUT (default: quickstart-run/NAME). Rerun it to resume.
set -euo pipefail
script_directory=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
input_directory=${1:-}
command -v fairseq-translate > /dev/null || source "$script_directory/../../scripts/environment.sh" ""
python=$(dirname "$(command -v fairseq-translate)")/python
[[ -x $python ]] || python=python3

compute_checksum() {
  find -H "$1" -maxdepth 1 ! -type d -exec cksum {} + | sort | cksum | cut -d ' ' -f 1
}

if [[ -z $input_directory ]]; then
  output_directory=${OUT:-quickstart-run/synthetic}
  input_directory=$output_directory/synthetic-text
  vocabulary_size=1000
  data_description='synthetic text from a small grammar, which says nothing of real translation'
  "$python" "$script_directory/synthetic_corpus.py" "$input_directory"
else
  # The name includes a checksum of the files, so that edited text never reuses an earlier run's model.
  output_directory=${OUT:-quickstart-run/$(basename "$input_directory")-$(compute_checksum "$input_directory")}
  vocabulary_size=4000
  data_description="$input_directory; a model this small and this briefly trained only shows that the job runs"
fi
pairs=$("$python" "$script_directory/quickstart_data.py" "$input_directory" "$output_directory/raw")
{ read -r trained_pairs; read -r test_pairs; } <<< "$pairs"

if [[ ! -f $output_directory/data-bin/manifest.json ]]; then
  fairseq-preprocess --lang-pairs "$trained_pairs,$test_pairs" --vocab-size "$vocabulary_size" \
    --trainpref "$output_directory/raw/train" --validpref "$output_directory/raw/valid" \
    --testpref "$output_directory/raw/test" --destdir "$output_directory/data-bin"
fi

flags=(
  --task multilingual_translation --lang-pairs "$trained_pairs" --decoder-langtok
  --arch multilingual_transformer --share-encoders --share-decoders --share-all-embeddings
  --encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 64 --encoder-ffn-embed-dim 256
  --encoder-attention-heads 4 --decoder-attention-heads 4
  --optimizer adam --adam-betas '(0.9, 0.98)' --lr 0.006 --lr-scheduler inverse_sqrt --warmup-updates 100
  --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --dropout 0.1 --max-tokens 300
  --no-epoch-checkpoints --log-format tqdm --log-interval 10 --skip-invalid-size-inputs-valid-test
  --distributed-world-size 1
)
# The limits count updates, not time, so that a busy machine takes longer but trains the same model.
fairseq-train "$output_directory/data-bin" "${flags[@]}" --save-dir "$output_directory/parent" \
  --max-update "${PARENT_UPDATES:-400}"
fairseq-train "$output_directory/data-bin" "${flags[@]}" --save-dir "$output_directory/adapters" \
  --finetune --finetune-from-model "$output_directory/parent/checkpoint_best.pt" --adapter-latent-size 32 --lr 0.002 \
  --max-update "${ADAPTER_UPDATES:-900}"

bash "$script_directory/evaluate.sh" "$output_directory" "$trained_pairs" "$test_pairs" parent adapters
echo "Data: $data_description."

# print_sample LABEL FILE
print_sample() {
  printf '  %-10s %s\n' "$1" "$(head -n 1 "$output_directory/results/$2")"
}
IFS=, read -ra directions <<< "${test_pairs//:/-}"
for index in $(printf '%s\n' 0 1 $((${#directions[@]} - 1)) | uniq); do
  pair=${directions[index]}
  printf '\n%s\n' "$pair"
  print_sample source "parent/$pair.source"
  print_sample reference "parent/$pair.reference"
  print_sample parent "parent/$pair.translation"
  print_sample adapters "adapters/$pair.translation"
done
first_pair=${trained_pairs%%,*}
printf '\nTo translate more:\n  %q --path %q -s %s -t %s < input.txt\n' \
  "$(command -v fairseq-translate)" "$output_directory/adapters/checkpoint_best.pt" \
  "${first_pair%:*}" "${first_pair#*:}"
