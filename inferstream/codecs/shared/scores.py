"""A model's scores: checked for NaN, and made probabilities."""

import numpy as np

from inferstream.schemas.tensor import Array

NOT_FINITE = "the model's output holds NaN or infinity"


def finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise ValueError(NOT_FINITE)
    return values


@np.errstate(all="ignore")
def probabilities(scores: Array, activation: str | None, datatype: str = "FP32") -> Array:
    """Along the last axis, into a new array. Without an `activation`, softmax unless a row is a distribution already.

    A row that holds NaN gives NaN, and harms no other.
    """
    scores = scores.astype(np.float32)
    if activation == "none":
        return scores
    if activation == "sigmoid":
        return np.asarray(1 / (1 + np.exp(-scores)))
    is_done: Array = np.zeros(scores.shape[:-1], bool)
    if activation is None:
        # An engine may compute in half precision whatever it returns.
        is_done = (scores.min(-1) >= 0) & (abs(scores.sum(-1) - 1) < (1e-2 if datatype == "BF16" else 2e-3))
        if is_done.all():
            return scores
    powers: Array = np.exp(scores - scores.max(-1, keepdims=True))
    powers /= powers.sum(-1, keepdims=True)
    powers[is_done] = scores[is_done]
    return powers
