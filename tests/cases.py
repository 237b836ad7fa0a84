"""The table of public ops that drives the contract suite, and one way to check any call."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import reference
from support import (
    as_laid_out,
    as_tuple,
    assert_accurate,
    default_float,
    lay_out,
    random_values,
)

import arrayops as ao


class Case(NamedTuple):
    name: str
    # (rng, shape of the first operand, dtype) -> NumPy arguments
    arguments: Callable
    takes_complex: bool = True
    least_axes: int = 0

    @property
    def op(self):
        return getattr(ao, self.name)

    def takes(self, keyword):
        return keyword in inspect.signature(self.op).parameters

    def expected(self, xp, *args, **kwargs):
        function = getattr(reference, self.name)
        return as_many(function(*args, default=default_float(xp), **kwargs))


def as_many(expected):
    return (expected,) if isinstance(expected, reference.Expected) else expected


def one(rng, shape, dtype):
    return (random_values(rng, shape, dtype),)


def two(rng, shape, dtype):
    return random_values(rng, shape, dtype), random_values(rng, shape, dtype)


def with_real_dout(rng, shape, dtype):
    return random_values(rng, shape, dtype), random_values(rng, shape, reference.real(dtype))


def with_scalar_dout(rng, shape, dtype):
    return random_values(rng, shape, dtype), np.array(3).astype(reference.real(dtype))


def pair_with_dout(rng, shape, dtype):
    return *two(rng, shape, dtype), random_values(rng, shape[:-1], dtype)


def table_and_ids(rng, shape, dtype):
    return random_values(rng, shape, dtype), rng.integers(0, shape[0] or 1, (shape[0], 2))


def table_ids_and_dout(rng, shape, dtype):
    return *table_and_ids(rng, shape, dtype), random_values(rng, (shape[0], 2, shape[1]), dtype)


CASES = {
    case.name: case
    for case in [
        Case("abs_grad", with_real_dout),
        Case("abs_double_grad", two),
        Case("squared_l2_norm", one),
        Case("squared_l2_norm_grad", with_scalar_dout),
        Case("rowwise_sum", one, least_axes=2),
        Case("colwise_sum", one, least_axes=2),
        Case("cos_sim", two, takes_complex=False, least_axes=1),
        Case("cos_sim_grad", pair_with_dout, takes_complex=False, least_axes=1),
        Case("embedding", table_and_ids, least_axes=2),
        Case("embedding_grad", table_ids_and_dout, least_axes=2),
    ]
}


def check(xp, name, *args, layout="plain", **kwargs):
    """Call an op on NumPy arguments, moved to `xp`, and compare it with the reference.

    `layout` is one for all arrays, or a list with one for each.
    """
    case = CASES[name]
    arguments = dict(enumerate(args)) | kwargs
    layouts = iter([layout] * len(arguments) if isinstance(layout, str) else layout)
    given, clean = dict(arguments), dict(arguments)
    for key, value in arguments.items():
        if isinstance(value, np.ndarray):
            own = next(layouts)
            given[key], clean[key] = lay_out(xp, value, own), as_laid_out(value, own)
    given_args, clean_args = ([one.pop(k) for k in range(len(args))] for one in (given, clean))
    results = as_tuple(case.op(*given_args, **given))
    expected = case.expected(xp, *clean_args, **clean)
    for result, wanted in zip(results, expected, strict=True):
        assert_accurate(xp, result, wanted)
    return results
