"""Letting CTranslate2's wheel, which loads libcublas.so.12, use the cuBLAS wheel that was installed with torch."""

import ctypes
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

_LIBRARY_NAME = "libcublas.so.12"


def link_cublas(link_directory: Path) -> dict[str, str]:
    """Return the environment variables under which libcublas.so.12 loads. It may be a link to a later version."""
    with suppress(OSError):
        ctypes.CDLL(_LIBRARY_NAME)
        return {}
    package = find_spec("nvidia")
    directories = (package.submodule_search_locations if package else None) or []
    libraries = [path for directory in directories for path in Path(directory).glob("*/lib/libcublas.so.*")]
    if not libraries:
        return {}
    library = min(libraries, key=lambda path: path.name)  # version 12 if it is installed
    link_directory.mkdir()
    (link_directory / _LIBRARY_NAME).symlink_to(library)
    # libcublas finds libcublasLt through $ORIGIN, which is the link's directory, so the target's is needed too.
    search_path = [str(link_directory), str(library.parent), os.environ.get("LD_LIBRARY_PATH")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, search_path))}
