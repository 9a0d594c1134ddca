"""Rounds a matrix so that the errors of its rows cancel on the data that it meets, as GPTQ does."""

import numpy as np

# Of each channel's variance, added to the covariance, since a few rows estimate that poorly.
_DAMPING = 0.5
_BLOCK = 64
MOST_CHANNELS = 4096  # the time grows with their cube
Limits = tuple[int, int]


def round_together(
    matrix: np.ndarray, rows: np.ndarray, variance: np.ndarray, scale: np.ndarray, limits: Limits
) -> np.ndarray:
    """`rows.T @ rows` estimates the covariance of the data. The widest channel goes first.

    Each element has its own `scale`. The result counts those.
    """
    order = np.argsort(-variance, kind="stable")
    matrix, scale, rows = matrix[order], scale[order], rows[:, order]
    covariance = rows.T @ rows + np.diag(_DAMPING * variance[order] + 0.01 * variance.mean())
    # Column `i` says how much of each earlier channel's error the channel `i` can make up for.
    shares = np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1]
    shares = (shares / np.diag(shares)).astype("float32")
    rounded, errors = np.empty_like(matrix), np.empty_like(matrix)
    for start in range(0, len(matrix), _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = matrix[block] + shares[:start, block].T @ errors[:start]
        for i, row in enumerate(wanted, start):
            steps = (row + shares[start:i, i] @ errors[start:i]) / scale[i]
            rounded[i] = np.rint(steps).clip(*limits)
            errors[i] = matrix[i] - rounded[i] * scale[i]
    return rounded[np.argsort(order)]
