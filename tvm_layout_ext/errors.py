"""How a rule declines, and how bad input is reported."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class Decline(Exception):
    """Raised with the reason why a rule does not apply."""


class UserError(ValueError):
    """Its message names the cause and the remedy."""


def summary(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextlib.contextmanager
def failing_with(cause: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{cause}: {summary(error).rstrip('.')}. {remedy}") from error


def nearest(word: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(valid), n=1, cutoff=0)[0]


def suggestion(word: str, valid: Iterable[str]) -> str:
    """The end of a sentence about a misspelt name."""
    names = list(valid)
    return f"; did you mean {nearest(word, names)!r}?" if names else ""
