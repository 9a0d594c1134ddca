"""Tells a person at a terminal what takes the time. Logs and pipes get nothing."""

import sys


def show_stage(name: str) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"{name}...", file=sys.stderr, flush=True)
