"""One step of training two towers that share an embedding table."""

import arrayops as ao


def training_step(xp, table, ids, dout, max_norm, learning_rate):
    """`ids` holds the bags of both towers. `dout` stands for a loss's gradient."""
    towers = ao.embedding_bag(table, ids)
    x, y = towers[0], towers[1]
    scores = ao.cos_sim_matrix(x, y)
    dtowers = xp.empty_like(towers)
    ao.cos_sim_matrix_grad(x, y, dout, out=(dtowers[0], dtowers[1]))
    gradient = ao.embedding_bag_grad(table, ids, dtowers, sparse=True)
    clipped, _ = ao.clip_by_global_norm(gradient, max_norm)
    return ao.scatter_add(table, *clipped, alpha=-learning_rate), scores
