"""The random choices that make up one numbered case of the campaign."""

import math
import random

import ml_dtypes
import numpy as np
import reference
from support import COMPLEXES, INTEGERS, REALS, has_dtype, random_values

SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 8, 12, 16, 17, 32, 33, 64, 100, 129, 256, 1025, 4096]
WHOLE = ["bool", *INTEGERS]
# Shares of the accumulator's exponents that leave room to add values up, or to multiply three.
FOR_SUMS, FOR_PRODUCTS = 0.8, 0.25


class Draws:
    """`form` decides what may need a new kernel, such as dtypes and shapes; `rng` all the rest."""

    def __init__(self, xp, number, form, budgets):
        self.xp, self.form, self.rng = xp, random.Random(form), np.random.default_rng(number)
        self.budget = self.form.choices(list(budgets), budgets.values())[0]
        self.is_extreme, self.is_spoiled = self.rng.random(2) < (0.4, 0.2)
        # Half of the other cases scale all operands alike: this is the share of the exponents.
        self.common_scale = self.vary([0, 0, self.rng.uniform(-0.3, 0.3), self.rng.uniform(-1, 1)])
        self.has_few_values = self.rng.random() < 0.2
        self.has_subnormals = "jax" not in xp.__name__

    def pick(self, options):
        return self.form.choice(options)

    def chance(self, probability):
        return self.form.random() < probability

    def vary(self, options):
        """Like `pick`, for a choice that needs no other kernel."""
        return options[self.rng.integers(len(options))]

    def among(self, dtypes):
        return self.pick([dtype for dtype in dtypes if has_dtype(self.xp, dtype)])

    def dtype(self, *, real=False, like=None):
        if like and self.chance(0.6):
            return reference.real(like) if real else like
        return self.among(
            self.pick([["float32"], REALS, REALS, REALS, WHOLE, REALS if real else COMPLEXES])
        )

    def shape(self, least, most=4):
        """One with no more elements than the budget, also if its empty axes had length 1."""
        shape, room = [], self.budget
        for left in reversed(range(self.form.randint(least, most))):
            if not left and self.chance(0.15 if self.budget < 1000 else 0.8):
                shape.append(self.form.randint(room // 2, room))
            else:
                shape.append(self.pick([size for size in SIZES if size <= room]))
            room //= shape[-1] or 1
        self.form.shuffle(shape)
        return tuple(shape)

    def broadcasting_to(self, shape):
        if self.chance(0.5):
            return tuple(shape)
        kept = shape[self.form.randint(0, len(shape)) :]
        return tuple(self.pick([size, size, 1]) for size in kept)

    def axis(self, ndim):
        if ndim and self.chance(0.6):
            return self.pick([-1, self.form.randrange(-ndim, ndim)])
        axes = self.form.sample(range(ndim), self.form.randint(0, ndim))
        return self.pick([None, tuple(axis - self.pick([0, ndim]) for axis in axes)])

    def where(self, shape):
        return self.mask(self.broadcasting_to(shape)) if self.chance(0.4) else None

    def mask(self, shape):
        return np.asarray(self.rng.random(shape) < self.vary([0.5, 0.5, 0.9, 0.1, 0, 1]))

    def values(self, shape, dtype, span=1, *, finite=False):
        """An operand, which may be a broadcast view."""
        stored = self.broadcasting_to(shape) if self.chance(0.15) else shape
        if dtype in WHOLE:
            values = self._whole_numbers(stored, dtype)
        else:
            values = self._real_numbers(stored, reference.real(dtype), span, finite).astype(dtype)
            if dtype in COMPLEXES:
                values.imag = self._real_numbers(stored, reference.real(dtype), span, finite)
        return values if stored == shape else np.broadcast_to(values, shape)

    def dout(self, shape, working, span=1, *, real=True, finite=False):
        """An array or a scalar that broadcasts to `shape`, and survives a cast to `working`."""
        dtype, shape = self.dtype(real=real, like=working), self.broadcasting_to(shape)
        is_scalar = self.chance(0.15)
        drawn = dtype
        if reference.real(dtype) == "float64" and reference.real(working) != "float64":
            drawn = "complex64" if dtype in COMPLEXES else "float32"
        values = self.values(() if is_scalar else shape, drawn, span, finite=finite)
        values = values.astype(dtype, copy=False)
        return self.pick([values.item(), values[()]]) if is_scalar else values

    def ids(self, shape, rows, *, some_bad=False):
        dtype = self.pick(["int64", "int32", self.among(INTEGERS)])
        info = np.iinfo(dtype)
        count = max(min(rows, info.max + 1), 1)
        ids = self.rng.integers(0, self.vary([count, count, min(count, 2)]), shape)
        if self.vary([True, False, False, False]):
            ids = np.sort(ids, axis=None).reshape(shape)
        ids = np.asarray(count - 1 - ids if self.vary([True, False]) else ids, dtype)
        if some_bad:
            wrong = [-1, rows, 2**32, 2**32 + 1, 2**16, -rows - 1, info.min, info.max]
            wrong = np.array([one for one in wrong if info.min <= one <= info.max], dtype)
            ids = np.where(self._some(shape), self.rng.choice(wrong, shape), ids)
        return ids

    def _slices(self, shape):
        """A shape with an element for each of some rows, columns or planes."""
        return [self.vary([size, 1]) for size in shape]

    def _some(self, shape):
        return self.rng.random(shape) < self.vary([0.2, 1.5 / (math.prod(shape) + 1)])

    def _whole_numbers(self, shape, dtype):
        if dtype == "bool" or not self.is_extreme:
            return np.asarray(random_values(self.rng, shape, dtype))
        largest = min(np.iinfo(dtype).max, 2**40)  # so that no sum wraps
        return np.asarray(self.rng.integers(-largest * (dtype[0] == "i"), largest, shape, dtype))

    @np.errstate(all="ignore")
    def _real_numbers(self, shape, dtype, span, finite):
        rng, info = self.rng, ml_dtypes.finfo(dtype)
        source = self.vary([*[rng.standard_normal] * 5, rng.random, self._few_values])
        values = self._few_values(shape) if self.has_few_values else source(shape)
        if self.vary([True, False, False]):
            values = values * (rng.random(self._slices(shape)) < 0.7)
        if span and (not self.is_extreme or self.vary([True, True, False])):
            exponents = self._exponents(self._slices(shape), dtype, span)
            values = np.clip(np.ldexp(values, exponents), -float(info.max), float(info.max))
        if not self.has_subnormals:  # JAX flushes them, also in a product that still counts
            working = np.finfo(reference.summed(dtype))
            least = max(float(info.tiny), float(working.tiny / working.eps))
            values = np.where(np.abs(values) < least, 0, values)
        if self.is_spoiled and not finite and self.vary([True, False]):
            values = np.where(
                self._some(shape), rng.choice([np.nan, np.inf, -np.inf], shape), values
            )
        return np.asarray(values).astype(dtype)

    def _few_values(self, shape):
        """Which tie, cancel and make zero vectors."""
        return self.rng.integers(-2, 3, shape).astype(float)

    def _exponents(self, shape, dtype, span):
        """Anywhere, or near where values or their squares leave the range."""
        info, reach = ml_dtypes.finfo(dtype), span * np.finfo(reference.summed(dtype)).maxexp
        low, high = info.minexp - info.nmant, min(info.maxexp, int(reach))
        low = max(low, -int(reach)) if span < FOR_SUMS else low
        if not self.is_extreme:
            return int(self.common_scale * high)
        if self.vary([True, False]):
            return self.rng.integers(low, high + 1, shape)
        edges = [low, info.minexp, low // 2, info.minexp // 2, 0, high // 2, high]
        near = self.rng.choice(edges, shape) + self.rng.integers(-4, 5, shape)
        return np.clip(near, low, high)
