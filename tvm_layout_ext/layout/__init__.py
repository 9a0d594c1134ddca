"""Layout conversion: one rule per operator, one engine, and the two drivers that ask it."""

from . import rules  # noqa: F401  (fills the rule table)
