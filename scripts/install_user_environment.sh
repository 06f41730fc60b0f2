#!/usr/bin/env bash
# Create a virtual environment with what `pip install '.[hub,evaluate]'` gives a user, except the package itself: Python 3.15,
# no transformers, and therefore the latest tokenizers. The tests install the package on top of it.
set -euo pipefail
directory=${1:?usage: install_user_environment.sh DIRECTORY}
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh" dev
interpreter=$(find_python python3.15)
"$interpreter" -m venv --clear "$directory"

# The CUDA libraries and Triton are 4 GB, and their wheels are the same for every Python release. Hard links to .venv's
# files share them, and pip still checks their versions. Hard links need both directories on one file system.
shopt -s nullglob
shared_packages=("$root"/.venv/lib/python*/site-packages/{nvidia,nvidia_*.dist-info,triton,triton-*.dist-info})
if ((${#shared_packages[@]})) && [[ $(stat -c %d "$directory") == "$(stat -c %d "$root/.venv")" ]]; then
  cp --archive --link "${shared_packages[@]}" "$directory"/lib/python*/site-packages
fi

grep -v '^tokenizers==' "$root/tested-versions.txt" > "$directory/constraints.txt"
"$directory/bin/pip" install --quiet --no-compile --constraint "$directory/constraints.txt" --only-deps "$root[hub,evaluate]"
