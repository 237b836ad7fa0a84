"""Each op as a fluent user of another library writes it. A peer is timed in its quickest form."""

import importlib.util
from functools import partial

import numpy as np


def _dots(xp, x, y, axis=-1):
    if y.ndim == 1 < x.ndim:
        return x @ y
    return xp.vecdot(x, y, axis=axis) if xp is np else xp.sum(x * y, axis=axis)


def _cosine(xp, x, y, axis=-1):
    return _dots(xp, x, y, axis) / xp.sqrt(_dots(xp, x, x, axis) * _dots(xp, y, y, axis))


def _cosine_gradients(xp, x, y, dout, axis=-1):
    xx, yy = _dots(xp, x, x, axis), _dots(xp, y, y, axis)
    cross = dout / xp.sqrt(xx * yy)
    along = cross * _dots(xp, x, y, axis)
    spread = partial(xp.expand_dims, axis=axis)
    dx = spread(cross) * y - spread(along / xx) * x
    if y.ndim == 1 < x.ndim:
        return dx, cross @ x - xp.sum(along) / yy * y
    return dx, spread(cross) * x - spread(along / yy) * y


def array_forms(xp):
    """Forms that NumPy, CuPy, PyTorch and JAX share, given their standard namespace."""

    def wide(x):
        """Half types would overflow or lose the sum, and integers would wrap."""
        if x.dtype.itemsize >= 4:
            return x
        return xp.astype(x, xp.float32 if x.dtype.itemsize == 2 else xp.float64)

    def masked(x, where):
        return x if where is None else xp.where(where, x, xp.zeros((), dtype=x.dtype))

    def squared_norm(x, axis=None, where=None):
        x = masked(wide(x), where)
        return xp.sum(xp.abs(x) ** 2 if "complex" in str(x.dtype) else x * x, axis=axis)

    def norm_gradient(x, dout, axis=None, where=None):
        factor = 2 * (dout if axis is None else xp.expand_dims(dout, axis=axis))
        return masked(x * (xp.astype(factor, x.dtype) if x.dtype.itemsize == 2 else factor), where)

    def total(x, axis, where=None):
        dtype = xp.float32 if x.dtype.itemsize == 2 else None
        return xp.sum(masked(x, where), axis=axis, dtype=dtype)

    def rounded(result, like):
        return xp.astype(result, like.dtype) if like.dtype.itemsize == 2 else result

    def cosine_gradients(x, y, dout, axis=-1):
        return tuple(rounded(d, x) for d in _cosine_gradients(xp, wide(x), wide(y), dout, axis))

    return {
        "abs_grad": [lambda x, dout, where=None: masked(xp.sign(x) * dout, where)],
        "abs_double_grad": [lambda x, ddx: xp.sign(x) * ddx],
        "squared_l2_norm": [squared_norm],
        "squared_l2_norm_grad": [norm_gradient],
        "rowwise_sum": [partial(total, axis=1)],
        "colwise_sum": [partial(total, axis=0)],
        "cos_sim": [lambda x, y, axis=-1: rounded(_cosine(xp, wide(x), wide(y), axis), x)],
        "cos_sim_grad": [cosine_gradients],
        "embedding": [lambda table, ids: table[ids]],
    }, wide


def by_hand(xp):
    """NumPy or CuPy."""
    forms, wide = array_forms(xp)

    def norm_by_blas(x, axis=None, where=None):
        x = wide(x) if where is None else xp.where(where, wide(x), 0)
        if axis is None:
            x = x.ravel("K")
            return xp.vdot(x, x).real
        return (np.vecdot(x, x, axis=axis) if xp is np else (x.conj() * x).sum(axis)).real

    def scatter(table, ids, dout):
        dout = wide(dout)
        total = xp.zeros(table.shape, dout.dtype)
        parts = dout.real.dtype  # CuPy can't scatter complex numbers
        xp.add.at(total.view(parts), ids, dout.view(parts))
        return total.astype(table.dtype) if table.itemsize == 2 else total

    forms["squared_l2_norm"].append(norm_by_blas)
    forms["embedding"].append(lambda table, ids: table.take(ids, axis=0))
    forms["embedding_grad"] = [scatter]
    return forms


def torch_forms():
    import torch
    from torch.nn import functional

    class Standard:
        """The few standard functions that PyTorch spells differently."""

        astype, sign = staticmethod(torch.Tensor.to), staticmethod(torch.sgn)

        @staticmethod
        def expand_dims(x, axis):
            return x.unsqueeze(axis)

        def __getattr__(self, name):
            return getattr(torch, name)

    def squared_norm(x, axis=None):
        return torch.linalg.vector_norm(x, dim=axis, dtype=torch.float32) ** 2

    # vector_norm and addcmul make fewer temporaries than the shared forms do.
    def lengths_and_dots(x, y):
        lengths = (torch.linalg.vector_norm(side, dim=-1, keepdim=True) for side in (x, y))
        return *lengths, (x @ y if y.ndim == 1 else torch.linalg.vecdot(x, y))[:, None]

    def cosine(x, y):
        x_length, y_length, dots = lengths_and_dots(x, y)
        return (dots / (x_length * y_length))[:, 0]

    def cosine_gradients(x, y, dout):
        x_length, y_length, dots = lengths_and_dots(x, y)
        cross = dout[:, None] / (x_length * y_length)
        along = cross * dots
        dx = torch.addcmul(cross * y, -along / x_length**2, x)
        if y.ndim == 1:
            return dx, cross[:, 0] @ x - along.sum() / y_length**2 * y
        return dx, torch.addcmul(cross * x, -along / y_length**2, y)

    def dense_backward(table, ids, dout):
        return torch.ops.aten.embedding_dense_backward(dout, ids, len(table), -1, False)

    forms, _ = array_forms(Standard())
    forms["squared_l2_norm"].append(squared_norm)
    forms["cos_sim"] += [cosine, lambda x, y: functional.cosine_similarity(x, y, dim=-1)]
    forms["cos_sim_grad"].append(cosine_gradients)
    forms["embedding"] = [lambda table, ids: functional.embedding(ids, table)]
    forms["embedding_grad"] = [
        lambda table, ids, dout: torch.zeros_like(table).index_add_(0, ids, dout),
        dense_backward,
    ]
    return forms


def jax_forms():
    import jax
    import jax.numpy as jnp

    def through_autodiff(x, y, dout):
        def cosine(x, y):
            return jnp.sum(x * y, -1) / (jnp.linalg.norm(x, axis=-1) * jnp.linalg.norm(y, axis=-1))

        return jax.vjp(cosine, x, y)[1](dout)

    forms, _ = array_forms(jnp)
    forms["cos_sim_grad"].append(through_autodiff)
    forms["embedding_grad"] = [lambda table, ids, dout: jnp.zeros_like(table).at[ids].add(dout)]
    return forms


class Peer:
    """A library's forms, and how to bring it arrays, compile a form and wait for a result."""

    def __init__(self, name, version, forms, wait, adopt=lambda x: x, compile=lambda f: f):
        self.name, self.version, self.forms = name, version, forms
        self.wait, self.adopt, self.compile = wait, adopt, compile


def hand_written(xp, wait):
    name = "NumPy" if xp is np else "CuPy"
    return Peer(name, f"{name} {xp.__version__}", by_hand(xp), wait)


def installed(xp, wait):
    """The peers that are installed, for the device of `xp`."""
    peers, on_gpu = [hand_written(xp, wait)], xp is not np
    if importlib.util.find_spec("torch"):
        import torch

        def compile_afresh(function):
            torch.compiler.reset()
            return torch.compile(function, dynamic=False)

        if torch.cuda.is_available() or not on_gpu:
            shared = f"PyTorch {torch.__version__}", torch_forms(), wait, torch.from_dlpack
            peers += [Peer("PyTorch", *shared), Peer("torch.compile", *shared, compile_afresh)]
    if importlib.util.find_spec("jax"):
        import jax

        if (jax.default_backend() == "gpu") == on_gpu:
            adopt = jax.numpy.from_dlpack if on_gpu else jax.numpy.asarray
            version = f"JAX {jax.__version__}"
            peers.append(
                Peer("jax.jit", version, jax_forms(), jax.block_until_ready, adopt, jax.jit)
            )
    return peers
