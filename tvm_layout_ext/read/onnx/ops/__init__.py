"""One file for each family of operators. Importing them fills the table in `node`."""

from . import (  # noqa: F401
    arithmetic,
    by_tvm,
    indexing,
    loops,
    nn,
    quantized,
    recurrent,
    reduce,
    sequences,
    shapes,
    signal,
    vision,
)
