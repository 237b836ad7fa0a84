"""Time each op beside PyTorch eager: `python benchmarks/families.py [cpu|gpu]`.

Prints a Markdown table. A time is the wall time of one call with default options, allocation
included: the median of five bursts, each ending in a synchronise. On the CPU, large cases have an
eighth of the rows.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # PyTorch's CPU allocator is slow without huge pages

import numpy as np
import torch
from torch.nn import functional

import arrayops as ao


class Case(NamedTuple):
    op: Callable
    label: str
    # (rows) -> tensors
    arguments: Callable
    rows: int
    is_large: bool = True


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype)


def uniform_ids(count, rows):
    return torch.randint(rows, (count,))


def zipf_ids(count, rows):
    return torch.asarray(np.random.default_rng(0).zipf(1.2, count) % rows)


def torch_cos_sim_grad(x, y, dout):
    """By hand, which is quicker than autograd through `cosine_similarity`."""
    x_norm, y_norm = (torch.linalg.vector_norm(side, dim=-1, keepdim=True) for side in (x, y))
    dots = x @ y if y.ndim == 1 else torch.linalg.vecdot(x, y)
    cross = dout[:, None] / (x_norm * y_norm)
    along = cross * dots[:, None]
    dx = torch.addcmul(cross * y, -along / x_norm**2, x)
    if y.ndim == 1:
        return dx, cross[:, 0] @ x - along.sum() / y_norm**2 * y
    return dx, torch.addcmul(cross * x, -along / y_norm**2, y)


PEERS = {
    ao.abs_grad: lambda x, dout: x.sgn() * dout,
    ao.abs_double_grad: lambda x, ddx: x.sgn() * ddx,
    ao.squared_l2_norm: lambda x: torch.linalg.vector_norm(x, dtype=torch.float32) ** 2,
    ao.squared_l2_norm_grad: lambda x, dout: x * (2 * dout),
    ao.rowwise_sum: lambda x: x.sum(1),
    ao.colwise_sum: lambda x: x.sum(0),
    ao.cos_sim: lambda x, y: functional.cosine_similarity(x, y, dim=-1),
    ao.cos_sim_grad: torch_cos_sim_grad,
    ao.embedding: lambda table, ids: functional.embedding(ids, table),
    ao.embedding_grad: lambda table, ids, dout: torch.zeros_like(table).index_add_(0, ids, dout),
}


def two(*shape, dtype=torch.float32):
    return lambda n: (normal(n, *shape, dtype=dtype), normal(n, *shape, dtype=dtype))


def one(*shape, dtype=torch.float32):
    return lambda n: (normal(n, *shape, dtype=dtype),)


def lookup(rows, width, dtype=torch.float32):
    return lambda n: (normal(rows, width, dtype=dtype), uniform_ids(n, rows))


def lookup_grad(ids):
    return lambda n: (torch.empty(50257, 256), ids(n, 50257), normal(n, 256))


HALF = torch.float16
CASES = [
    Case(ao.abs_grad, "{n}", two(), 2**27),
    Case(ao.abs_grad, "{n}, float16", two(dtype=HALF), 2**27),
    Case(ao.abs_grad, "{n}, complex64", lambda n: (normal(n, dtype=torch.cfloat), normal(n)), 2**26),
    Case(ao.abs_double_grad, "{n}", two(), 2**27),
    Case(ao.squared_l2_norm, "{n}", one(), 2**28),
    Case(ao.squared_l2_norm, "{n}, float16", one(dtype=HALF), 2**28),
    Case(ao.squared_l2_norm_grad, "{n}", lambda n: (normal(n), normal()), 2**27),
    Case(ao.rowwise_sum, "{n} x 256", one(256), 2**20),
    Case(ao.rowwise_sum, "{n} x 8", one(8), 2**25),
    Case(ao.colwise_sum, "{n} x 256", one(256), 2**20),
    Case(ao.colwise_sum, "{n} x 8", one(8), 2**25),
    Case(ao.cos_sim, "{n} x 256, paired", two(256), 2**19),
    Case(ao.cos_sim, "{n} x 256, one y", lambda n: (normal(n, 256), normal(256)), 2**20),
    Case(ao.cos_sim, "{n} x 768, float16", two(768, dtype=HALF), 2**18),
    Case(ao.cos_sim, "{n} x 8, paired", two(8), 2**24),
    Case(ao.cos_sim_grad, "{n} x 256, paired", lambda n: (*two(256)(n), normal(n)), 2**19),
    Case(ao.cos_sim_grad, "{n} x 256, one y", lambda n: (normal(n, 256), normal(256), normal(n)), 2**19),
    Case(ao.embedding, "{n} ids, table 2^20 x 128", lookup(2**20, 128), 2**20),
    Case(ao.embedding, "{n} ids, table 50257 x 768, float16", lookup(50257, 768, HALF), 2**18),
    Case(ao.embedding, "{n} ids, table 2^20 x 16", lookup(2**20, 16), 2**22),
    Case(ao.embedding_grad, "{n} uniform ids, table 50257 x 256", lookup_grad(uniform_ids), 2**19),
    Case(ao.embedding_grad, "{n} Zipf(1.2) ids, same table", lookup_grad(zipf_ids), 2**19),
    Case(ao.abs_grad, "{n}", two(), 2**10, False),
    Case(ao.squared_l2_norm, "{n}", one(), 2**10, False),
    Case(ao.colwise_sum, "{n} x 128", one(128), 32, False),
    Case(ao.cos_sim, "{n} x 128, paired", two(128), 32, False),
    Case(ao.cos_sim_grad, "{n} x 128, one y", lambda n: (normal(n, 128), normal(128), normal(n)), 32, False),
    Case(ao.embedding, "{n} ids, table 1000 x 128", lookup(1000, 128), 32, False),
]  # fmt: skip


def seconds_per_call(function, args, synchronise):
    def burst(calls):
        synchronise()
        start = time.perf_counter()
        for _ in range(calls):
            function(*args)
        synchronise()
        return (time.perf_counter() - start) / calls

    burst(2)
    calls = max(2, int(0.02 / burst(2)))
    return statistics.median(burst(calls) for _ in range(5))


def bytes_moved(op, tensors, results):
    """The least that the op must read and write."""
    read = [tensor.nbytes for tensor in tensors]
    if op is ao.embedding:
        read[0] = len(tensors[1].unique()) * tensors[0][0].nbytes
    elif op is ao.embedding_grad:
        read[0] = 0
    return sum(read) + sum(result.nbytes for result in results)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "gpu"])
    if on_gpu := parser.parse_args().device == "gpu":
        import cupy as xp

        torch.set_default_device("cuda")
        synchronise, hardware = torch.cuda.synchronize, torch.cuda.get_device_name()
    else:
        xp, synchronise, hardware = np, lambda: None, f"{os.cpu_count()} CPU cores"
    torch.manual_seed(0)

    source = normal(2**28 if on_gpu else 2**25)
    copy = seconds_per_call(torch.empty_like(source).copy_, [source], synchronise)
    bandwidth = 2 * source.nbytes / copy
    print(f"{hardware}; copy {bandwidth / 1e9:,.0f} GB/s;", end=" ")
    print(f"{xp.__name__} {xp.__version__}, torch {torch.__version__}\n")
    print("| Op | Case | arrayops, µs | Share of copy bandwidth | PyTorch, µs | Speed-up |")
    print("|---|---|--:|--:|--:|--:|")
    for op, label, arguments, rows, is_large in CASES:
        rows //= 8 if is_large and not on_gpu else 1
        tensors = arguments(rows)
        arrays = [xp.from_dlpack(tensor) for tensor in tensors]
        results = as_tuple(op(*arrays))
        for ours, theirs in zip(results, as_tuple(PEERS[op](*tensors)), strict=True):
            error = torch.dist(torch.from_dlpack(xp.asarray(ours)).cdouble(), theirs.cdouble())
            # Loose, because PyTorch's long float32 sums drift.
            assert error < 0.02 * theirs.cdouble().norm(), (op.__name__, label)
        ours = seconds_per_call(op, arrays, synchronise)
        theirs = seconds_per_call(PEERS[op], tensors, synchronise)
        share = f"{bytes_moved(op, tensors, results) / ours / bandwidth:.0%}" if is_large else ""
        label = label.format(n=f"2^{rows.bit_length() - 1}" if is_large else rows)
        print(
            f"| `{op.__name__}` | {label} | {ours * 1e6:,.0f} | {share} "
            f"| {theirs * 1e6:,.0f} | {theirs / ours:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
