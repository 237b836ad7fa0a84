"""Search, embeddings, norms and sums, with their gradients, for any Array API library.

They run as compiled loops on the CPU, and as CUDA kernels on an NVIDIA GPU.

>>> import arrayops as ao
>>> print(ao.cos_sim([3, 4], [4, 3]))
0.96
"""

from arrayops._base.results import Pairs, SparseRows, TopK
from arrayops._explain import Explanation, explain
from arrayops._ops.abs import abs_double_grad, abs_grad
from arrayops._ops.bags import embedding_bag, embedding_bag_grad
from arrayops._ops.clipping import clip_by_global_norm, global_norm
from arrayops._ops.cosine import cos_sim, cos_sim_grad
from arrayops._ops.cosine_matrix import cos_sim_matrix, cos_sim_matrix_grad
from arrayops._ops.embedding import embedding, embedding_grad, scatter_add
from arrayops._ops.normalize import normalize, normalize_grad
from arrayops._ops.norms import l2_norm, l2_norm_grad, squared_l2_norm, squared_l2_norm_grad
from arrayops._ops.search import cos_sim_pairs, cos_sim_topk, dot_topk
from arrayops._ops.search_index import SearchIndex
from arrayops._ops.sums import colwise_sum, rowwise_sum, sum

__version__ = "0.2.0"

__all__ = [
    "Explanation",
    "Pairs",
    "SearchIndex",
    "SparseRows",
    "TopK",
    "abs_double_grad",
    "abs_grad",
    "clip_by_global_norm",
    "colwise_sum",
    "cos_sim",
    "cos_sim_grad",
    "cos_sim_matrix",
    "cos_sim_matrix_grad",
    "cos_sim_pairs",
    "cos_sim_topk",
    "dot_topk",
    "embedding",
    "embedding_bag",
    "embedding_bag_grad",
    "embedding_grad",
    "explain",
    "global_norm",
    "l2_norm",
    "l2_norm_grad",
    "normalize",
    "normalize_grad",
    "rowwise_sum",
    "scatter_add",
    "squared_l2_norm",
    "squared_l2_norm_grad",
    "sum",
]
