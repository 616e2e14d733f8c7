"""Message passing in NumPy and float64, with the tensor of messages written out. It shares nothing with the library."""

import numpy as np
import oracle_scatter


def aggregate(x, source, target, targets, reduce, weight=None, rounded=lambda messages: messages):
    """Returns the output and the function from its gradient to x's and the weight's.

    Extremes are of the messages as `rounded` gives them.
    """
    scale = 1 if weight is None else weight.reshape(*weight.shape, *[1] * (x.ndim - weight.ndim))
    messages = x[source] * scale
    messages = rounded(messages) if reduce in ("amax", "amin") else messages
    index = np.broadcast_to(target.reshape(-1, *[1] * (x.ndim - 1)), messages.shape)
    out, to_messages = oracle_scatter.scatter_reduce(
        np.zeros((targets, *x.shape[1:])), 0, index, messages, reduce, False
    )

    def pullback(grad):
        shares = to_messages(grad)[1]
        # A message that lost an extreme sends nothing, even if its factors are not finite.
        sends = shares != 0 if reduce in ("amax", "amin") else True
        of_x = oracle_scatter.total(x.shape, source, np.where(sends, shares * scale, 0))
        if weight is None:
            return (of_x,)
        return of_x, np.where(sends, shares * x[source], 0).sum(tuple(range(weight.ndim, x.ndim)))

    return out, pullback


def edge_dot(a, b, source, target):
    def pullback(grad):
        return (
            oracle_scatter.total(a.shape, source, grad[..., None] * b[target]),
            oracle_scatter.total(b.shape, target, grad[..., None] * a[source]),
        )

    return (a[source] * b[target]).sum(-1), pullback
