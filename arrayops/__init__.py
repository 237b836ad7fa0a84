"""Ufunc-style array ops and their gradients, for any Array API library.

CuPy arrays run tuned CUDA kernels; all other arrays run one Array API formula for each op.

>>> import arrayops as ao
>>> print(ao.cos_sim([3, 4], [4, 3]))
0.96
"""

from arrayops._abs import abs_double_grad, abs_grad
from arrayops._cosine import cos_sim, cos_sim_grad
from arrayops._embedding import embedding, embedding_grad
from arrayops._norms import squared_l2_norm, squared_l2_norm_grad
from arrayops._sums import colwise_sum, rowwise_sum

__all__ = [
    "abs_double_grad",
    "abs_grad",
    "colwise_sum",
    "cos_sim",
    "cos_sim_grad",
    "embedding",
    "embedding_grad",
    "rowwise_sum",
    "squared_l2_norm",
    "squared_l2_norm_grad",
]
