"""Importing the module that --user-dir names. Nothing else imports a user's code, and no checkpoint can."""

import hashlib
import importlib.util
import sys
import traceback
from pathlib import Path

from fairseq.errors import UserError

_PACKAGE_PREFIX = "fairseq_user_"


def import_user_module(path: Path) -> None:
    """Import a Python file, or a directory with an __init__.py, once for each process."""
    file = (path / "__init__.py" if path.is_dir() else path).resolve()
    # A name that derives from the path cannot shadow an installed module.
    name = _PACKAGE_PREFIX + hashlib.sha256(bytes(file)).hexdigest()[:12]
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, file) if file.is_file() else None
    if spec is None or spec.loader is None:
        raise UserError(f"--user-dir {path} must be a .py file, or a directory with an __init__.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if file.parent in Path(frame.filename).parents
        ]
        location = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else file
        raise UserError(f"--user-dir cannot be imported: {location}: {cause}") from error
