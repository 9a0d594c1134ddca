"""One file for each family of operators. Importing them fills the table in `node`."""

from . import (  # noqa: F401
    activations,
    blocks,
    elementwise,
    grouped_attention,
    indexing,
    loops,
    nn,
    norms,
    products,
    quantized,
    recurrent,
    reduce,
    rotary,
    sequences,
    shapes,
    signal,
    transformers,
    unique,
    vision,
)
