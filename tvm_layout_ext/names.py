"""Suggestions for misspelt names."""

import difflib
from collections.abc import Iterable

import tvm


def nearest(word: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(valid), n=1, cutoff=0)[0]


def check_op_name(name: str) -> None:
    known = [str(op) for op in tvm.ir.Op.list_op_names()]
    if name not in known:
        by_last_part = {op.rpartition(".")[2]: op for op in known if op.startswith("relax.")}
        guess = by_last_part[nearest(str(name).rpartition(".")[2].lower(), by_last_part)]
        raise ValueError(f"unknown operator {name!r}; did you mean {guess!r}?")
