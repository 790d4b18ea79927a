"""Runs a script's cases, so that one that fails doesn't stop the others."""

import sys
import traceback
from collections.abc import Callable, Mapping


def run_cases(cases: Mapping[str, Callable[[], object]]) -> None:
    """Exits with a status of 1 if any case raised an exception."""
    failed = []
    for name, case in cases.items():
        try:
            case()
        except Exception:  # noqa: BLE001 - A case may fail in any way.
            print(f"{name} FAILED:\n{traceback.format_exc()}")
            failed.append(name)
    sys.exit(f"These cases failed: {', '.join(failed)}" if failed else 0)
