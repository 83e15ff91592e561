"""Packages that come only with an extra."""

import importlib.util

from kgdist.errors import KgdistError


def has_modules(*modules: str) -> bool:
    return all(map(importlib.util.find_spec, modules))


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if not has_modules(name)]:
        raise KgdistError(
            f"{purpose} needs {missing[0]}, which comes with the extra `{extra}`; "
            f"in kgdist's folder, run: pip install '.[{extra}]'"
        )
