#!/usr/bin/env bash
# Write IWSLT14 as plain text: OUT/{train,valid,test}.PAIR.LANG.
#
#   prepare_iwslt14.sh OUT              downloads de-en
#   prepare_iwslt14.sh OUT DIRECTORY    reads every pair in DIRECTORY
#
# DIRECTORY contains either the unpacked WIT3 release (de-en/train.tags.de-en.de, fa-en/...) or Moses-tokenised files
# such as train.de-en.de.
#
# The corpus is by Cettolo et al., from TED talks, under CC BY-NC-ND 3.0.
set -euo pipefail
shopt -s nullglob
output_directory=${1:?usage: prepare_iwslt14.sh OUT [DIRECTORY]}
input_directory=${2:-}
staging_directory=$(mktemp -d)
trap 'rm -rf "$staging_directory"' EXIT
mkdir "$staging_directory/text"

if [[ -z $input_directory ]]; then
  input_directory=$staging_directory
  curl -fsSL "${IWSLT14_URL:-https://dl.fbaipublicfiles.com/fairseq/data/iwslt14/de-en.tgz}" |
    tar -xz -C "$input_directory"
fi

unescape_xml() { sed -e 's/& \{0,1\}lt;/</g' -e 's/& \{0,1\}gt;/>/g' -e 's/& \{0,1\}amp;/\&/g'; }

for file in "$input_directory"/*/train.tags.*; do
  name=${file##*/train.tags.} # de-en.de
  # Titles and descriptions are translated, and other tagged lines are not. Every 23rd line is held out, as is usual.
  sed -E -e 's#</?(title|description)>##g' -e '/^[[:space:]]*<[a-z\/]/d' "$file" | unescape_xml \
    > "$staging_directory/all"
  awk 'NR % 23' "$staging_directory/all" > "$staging_directory/text/train.$name"
  awk '!(NR % 23)' "$staging_directory/all" > "$staging_directory/text/valid.$name"
  sed -n -E 's#.*<seg id="[0-9]+"> *(.*[^ ])? *</seg>.*#\1#p' "${file%/*}"/IWSLT14.*."$name".xml < /dev/null |
    unescape_xml > "$staging_directory/text/test.$name"
done

for file in "$input_directory"/{train,valid,test}.??-??.??; do
  sacremoses -q -l "${file##*.}" detokenize < "$file" | unescape_xml > "$staging_directory/text/${file##*/}"
done

files=("$staging_directory"/text/*)
if ((${#files[@]} == 0)); then
  echo "prepare_iwslt14.sh: $input_directory contains neither PAIR/train.tags.* nor train.PAIR.LANG files" >&2
  exit 1
fi
mkdir -p "$output_directory"
mv "${files[@]}" "$output_directory"
