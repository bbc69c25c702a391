"""An operator of one's own. List this file under `ops`, and models may use com.example.Swish."""

import numpy as np

from stageline.pipeline import elementwise


@elementwise("com.example.Swish", "x / (1.0f + exp(-beta * x))")
def swish(x, *, beta=1.0):
    return x / (1 + np.exp(-beta * x))
