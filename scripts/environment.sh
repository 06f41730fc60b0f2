# Source this file to create .venv in the checkout, if it is missing or outdated, and to add it to PATH.
# The first argument is an extra to install, such as dev.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$root/scripts/find_python.sh"
unset PYTHONDONTWRITEBYTECODE # container images often set it, and then every command would compile torch again
stamp=$root/.venv/installed${1:+-$1}
if [[ ! $stamp -nt $root/setup.py || ! $stamp -nt $root/tested-versions.txt ]]; then
  if [[ ! -x $root/.venv/bin/pip ]] || ! find_python "$root/.venv/bin/python" > /dev/null 2>&1; then
    if [[ -n ${PYTHON:-} ]]; then
      interpreter=$(find_python "$PYTHON")
    else
      interpreter=$(find_python "python$(< "$root/.python-version")" python3 python3.15 python3.13 python3.12)
    fi
    "$interpreter" -m venv --clear "$root/.venv"
  fi
  echo "installing into $root/.venv, for $("$root/.venv/bin/python" --version)" >&2
  # Most modules of the dependencies are never imported, and Python compiles the others on first use.
  "$root/.venv/bin/pip" install --quiet --no-compile --constraint "$root/tested-versions.txt" --editable "$root${1:+[$1]}"
  touch "$stamp"
fi
export PATH=$root/.venv/bin:$PATH
