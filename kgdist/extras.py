"""Packages that come only with an extra."""

import importlib.util

from kgdist.errors import KgdistError


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise KgdistError(
            f"{purpose} needs {missing[0]}, which comes with the extra `{extra}`; "
            f"in kgdist's folder, run: pip install '.[{extra}]'"
        )
