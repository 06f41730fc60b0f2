# Sourced by the scripts that create a virtual environment.

# find_python COMMAND...: print the executable of the first command that is Python 3.12 or later and has ensurepip.
find_python() {
  local candidate directory
  local check='import ensurepip, sys; print(sys.executable) if sys.version_info >= (3, 12) else sys.exit(1)'
  for candidate in "$@"; do
    # pyenv's shims fail below a .python-version that names a missing release. In / they run the user's default.
    for directory in . /; do
      (cd "$directory" && "$candidate" -c "$check" 2> /dev/null) && return
    done
  done
  echo "error: no candidate is Python 3.12 or later with venv and ensurepip (tried: $*); set PYTHON to such an interpreter" >&2
  return 1
}
