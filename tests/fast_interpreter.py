"""Speeds up Triton's interpreter by patching `triton.language` once for each kernel launch.

By default the interpreter patches it in every nested call, which takes most of its run time.
"""

from triton.runtime import interpreter

_original_patch_language = interpreter._patch_lang
_original_launch = interpreter.GridExecutor.__call__
_patched_modules = set()


def patch_language_once(function):
    if function.__module__ in _patched_modules:
        return None
    _patched_modules.add(function.__module__)
    return _original_patch_language(function)


def launch_kernel(*arguments, **keywords):
    _patched_modules.clear()
    return _original_launch(*arguments, **keywords)


def install():
    interpreter._patch_lang = patch_language_once
    interpreter.GridExecutor.__call__ = launch_kernel
