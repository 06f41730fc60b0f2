#!/usr/bin/env bash
# Install upstream fairseq into a directory, as the reference for tests and benchmarks. It needs micromamba.
set -euo pipefail
directory=${1:?usage: install_upstream.sh DIRECTORY}
if [[ ! -x $directory/bin/fairseq-train ]]; then
  micromamba create --quiet --yes --prefix "$directory" --channel conda-forge \
    python=3.10 fairseq=0.12.3 'pytorch=*=cpu*' sentencepiece tensorboardx
fi
