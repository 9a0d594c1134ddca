"""Writes results so that a failure leaves the old file whole."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import UserError


def check_output(path: Path) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise UserError(f"cannot write {path}. Name a file in an existing, writable folder.")


def write_whole(path: Path, write: Callable[[Path], Any]) -> None:
    """`write` fills a temporary file, which takes the place of `path` only if it succeeds."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".tvm-layout-ext-") as folder:
        write(draft := Path(folder, path.name))
        draft.replace(path)


def write_text(path: Path, text: str) -> None:
    write_whole(path, lambda draft: draft.write_text(text, encoding="utf-8"))
