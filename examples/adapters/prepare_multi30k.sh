#!/usr/bin/env bash
# Write Multi30k as OUT/{train,valid,test}.LANG, in English, German, French and Czech.
#
#   prepare_multi30k.sh OUT              downloads it
#   prepare_multi30k.sh OUT DIRECTORY    takes train.de, val.de, test_2016_flickr.de and so on, gzipped or not
#
# The corpus is by Elliott et al. (2016) and Barrault et al. (2018).
set -euo pipefail
output_directory=${1:?usage: prepare_multi30k.sh OUT [DIRECTORY]}
input_directory=${2:-}
url=${MULTI30K_URL:-https://raw.githubusercontent.com/multi30k/dataset/master/data/task1/raw}
staging_directory=$(mktemp -d)
trap 'rm -rf "$staging_directory"' EXIT

for language in en de fr cs; do
  for split_mapping in train:train val:valid test_2016_flickr:test; do
    name=${split_mapping%:*}.$language
    if [[ -z $input_directory ]]; then
      curl -fsSL "$url/$name.gz" | gzip -d
    elif [[ -f $input_directory/$name.gz ]]; then
      gzip -d < "$input_directory/$name.gz"
    else
      cat "$input_directory/$name"
    fi > "$staging_directory/${split_mapping#*:}.$language"
  done
done
mkdir -p "$output_directory"
mv "$staging_directory"/* "$output_directory"
