"""One file per family of operators. Importing them fills the tables in `signature`."""

from . import elementwise, image, index, manipulate, nn, reduce, reshape, without  # noqa: F401
