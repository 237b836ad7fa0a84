"""What is timed. Arguments are described here, and made by `data.py`."""

from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np


class Values(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float32"
    layout: str = "C"  # "F", or "shifted" for the view x[1:] of a flat array


class Ids(NamedTuple):
    count: int
    rows: int
    spread: str = "uniform"  # "Zipf" or "same"


@dataclass
class Case:
    op: str
    label: str
    arguments: tuple[Values | Ids, ...]
    keywords: dict = field(default_factory=dict)
    is_large: bool = True


def real(dtype):
    return {"complex64": "float32"}.get(dtype, dtype)


def spell(size):
    return f"2^{size.bit_length() - 1}" if size >= 2**13 and size.bit_count() == 1 else str(size)


def on_vectors(op, shape, dtype="float32", *, one_y=False, layout="C", is_large=True, **keywords):
    """A case of any op but the embeddings, whose first argument has this shape."""
    x = Values(shape, dtype, layout)
    y = Values(shape[-1:], dtype) if one_y else x
    axis = keywords.get("axis")
    reduced = () if axis is None else shape[:axis] + shape[axis + 1 :]
    others = {
        "abs_grad": [x._replace(dtype=real(dtype))],
        "abs_double_grad": [x],
        "squared_l2_norm_grad": [Values(reduced)],
        "cos_sim": [y],
        "cos_sim_grad": [y, Values(reduced or shape[:-1])],
    }
    notes = (
        [dtype] * (dtype != "float32") + ["one y"] * one_y + [f"axis {axis}"] * (axis is not None)
    )
    label = ", ".join([" x ".join(map(spell, shape)), *notes])
    return Case(op, label, (x, *others.get(op, [])), keywords, is_large)


def on_table(op, count, shape, dtype="float32", *, spread="uniform", is_large=True):
    arguments = [Values(shape, dtype), Ids(count, shape[0], spread)]
    if op == "embedding_grad":
        arguments.append(Values((count, shape[1]), dtype))
    notes = [dtype] * (dtype != "float32") + [f"{spread} ids"] * (spread != "uniform")
    label = ", ".join([f"{spell(count)} of {' x '.join(map(spell, shape))}", *notes])
    return Case(op, label, tuple(arguments), is_large=is_large)


def main_cases(shrink):
    """The published cases. Large ones have their rows divided by `shrink`."""

    def n(power):
        return 2**power // shrink

    return [
        on_vectors("abs_grad", (n(27),)),
        on_vectors("abs_grad", (n(27),), "float16"),
        on_vectors("abs_grad", (n(26),), "complex64"),
        on_vectors("abs_double_grad", (n(27),)),
        on_vectors("squared_l2_norm", (n(28),)),
        on_vectors("squared_l2_norm", (n(28),), "float16"),
        on_vectors("squared_l2_norm", (n(20), 256), axis=1),
        on_vectors("squared_l2_norm_grad", (n(27),)),
        on_vectors("colwise_sum", (n(20), 256)),
        on_vectors("colwise_sum", (n(25), 8)),
        on_vectors("rowwise_sum", (n(20), 256)),
        on_vectors("rowwise_sum", (n(25), 8)),
        on_vectors("cos_sim", (n(19), 256)),
        on_vectors("cos_sim", (n(20), 256), one_y=True),
        on_vectors("cos_sim", (n(18), 768), "float16"),
        on_vectors("cos_sim", (n(24), 8)),
        on_vectors("cos_sim_grad", (n(19), 256)),
        on_vectors("cos_sim_grad", (n(19), 256), one_y=True),
        on_table("embedding", n(20), (n(20), 128)),
        on_table("embedding", n(18), (50257, 768), "float16"),
        on_table("embedding", n(22), (n(20), 16)),
        on_table("embedding_grad", n(19), (50257, 256)),
        on_table("embedding_grad", n(19), (50257, 256), spread="Zipf"),
        on_table("embedding_grad", n(19), (50257, 256), spread="same"),
        on_vectors("abs_grad", (1024,), is_large=False),
        on_vectors("squared_l2_norm", (1024,), is_large=False),
        on_vectors("colwise_sum", (32, 128), is_large=False),
        on_vectors("cos_sim", (32, 128), is_large=False),
        on_vectors("cos_sim_grad", (32, 128), one_y=True, is_large=False),
        on_table("embedding", 32, (1000, 128), is_large=False),
        on_table("embedding_grad", 32, (1000, 128), is_large=False),
    ]


SWEEP_DTYPES = ["float32", "float16", "bfloat16", "float64", "complex64", "int8"]
SWEEP_WIDTHS = [2, 3, 7, 100, 300, 1000, 4097, 100_000, 8_000_003]


def width_sweep(dtype, width, size):
    """One row of the sweep over row widths, by column. Each array has about `size` bytes."""
    rows = max(size // np.dtype(dtype).itemsize // width, 2)
    shape = (rows, width)
    cases = {
        "row sum": on_vectors("rowwise_sum", shape, dtype),
        "column sum": on_vectors("colwise_sum", shape, dtype),
        "row norm": on_vectors("squared_l2_norm", shape, dtype, axis=1),
        "its gradient": on_vectors("squared_l2_norm_grad", shape, dtype, axis=1),
    }
    for op, name in (("cos_sim", "cosine"), ("cos_sim_grad", "cosine gradient")):
        for one_y in (False, True):
            case = on_vectors(op, shape, dtype, one_y=one_y) if dtype != "complex64" else None
            cases[name + ", one y" * one_y] = case
    cases["embedding"] = on_table("embedding", rows, shape, dtype)
    cases["embedding gradient"] = on_table(
        "embedding_grad", rows, (max(rows // 8, 1), width), dtype
    )
    return cases


def layout_sweep(dtype, form, size):
    """One row of the sweep over layouts and keywords, by column."""
    rows = max(size // np.dtype(dtype).itemsize // (64 * 320), 4) * 64
    shape, options = {
        "prime length": ((_prime_below(rows * 320),), {}),
        "x[1:]": ((rows, 320), {"layout": "shifted"}),
        "Fortran order": ((rows, 320), {"layout": "F"}),
        "middle axis": ((64, rows // 64, 320), {"axis": 1}),
        "where=": ((rows, 320), {"where": Values((rows, 320), "bool")}),
        "out=": ((rows, 320), {"out": True}),
    }[form]
    ops = ["abs_grad", "squared_l2_norm", "squared_l2_norm_grad", "rowwise_sum", "colwise_sum"]
    cases = dict.fromkeys([*ops, "cos_sim", "cos_sim_grad"])
    for op in cases:
        unfit = (
            ("cos" in op and (dtype == "complex64" or form == "where="))
            or ("sum" in op and form in ("prime length", "middle axis"))
            or (op == "abs_grad" and form == "middle axis")
        )
        if not unfit:
            cases[op] = on_vectors(op, shape, dtype, **options)
    return cases


SWEEP_FORMS = ["prime length", "x[1:]", "Fortran order", "middle axis", "where=", "out="]


def _prime_below(limit):
    return next(n for n in range(limit, 1, -1) if np.all(n % np.arange(2, int(n**0.5) + 1)))
