"""Making one drawn call with random layouts and `out=`, and checking all that it touched."""

import math

import allowances
import array_api_compat as compat
import numpy as np
import pytest
import reference
from cases import CASES, as_many
from support import (
    COMPLEXES,
    HALVES,
    LAYOUTS,
    REALS,
    as_tuple,
    assert_accurate,
    default_float,
    lay_out,
    make,
)
from test_host_inputs import FORMS

import arrayops as ao
from arrayops.testing import to_numpy

TAKING_OUT = {name for name, case in CASES.items() if case.takes("out")}
OWN_LAYOUTS = ["plain"] * 5 + [layout for layout in LAYOUTS if layout != "broadcast"]
HOST_LAYOUTS = ["big-endian", "read-only", "misaligned"]


def is_same(first, second):
    return first.tobytes() == second.tobytes() or np.array_equal(first, second, equal_nan=True)


def on_host(array):
    values = to_numpy(array)
    return values.astype(values.dtype.newbyteorder("="))


def memory(value):
    """The bytes of an array. CuPy would compile a kernel to gather those of a view."""
    if compat.is_cupy_array(value) and value.base is not None:
        value = value.base
    return to_numpy(value).tobytes() if compat.is_array_api_obj(value) else None


def window(xp, flat, shape, start, layout):
    """A view of a 1-D array that has at least `start` more than twice as many elements."""
    size = math.prod(shape)
    if layout == "padded" and shape:
        rows = xp.reshape(flat[start : start + 2 * size], (*shape[:-1], 2 * shape[-1]))
        return rows[..., : shape[-1]]
    step = 2 if layout == "stepped" else 1
    flat = flat[start : start + step * size : step]
    if layout == "fortran":
        return xp.permute_dims(xp.reshape(flat, shape[::-1]), tuple(reversed(range(len(shape)))))
    return xp.reshape(flat[::-1] if layout == "reversed" else flat, shape)


class Out:
    """An `out` in the midst of a buffer, where an operand may lie too."""

    def __init__(self, draws, expected, operand):
        xp, shape = draws.xp, np.shape(expected.value)
        layouts = [one for one in OWN_LAYOUTS if one != "reversed" or "torch" not in xp.__name__]
        self.dtype = expected.dtype
        if operand is None and expected.dtype in REALS + COMPLEXES and draws.chance(0.3):
            others = COMPLEXES + (REALS if expected.dtype in REALS else [])
            self.dtype = draws.among(set_aside_halves(others, expected.dtype))
        size = max(math.prod(shape), 0 if operand is None else operand.size)
        self.before = np.full(2 * size + 16, 7, self.dtype)
        own, other = ((draws.pick([0, 0, 8, 1]), draws.pick(layouts)) for _ in range(2))
        if operand is not None:
            other = own if draws.chance(0.4) else other
            window(np, self.before, operand.shape, *other)[...] = operand
        self.buffer = make(xp, self.before)
        self.array = window(xp, self.buffer, shape, *own)
        self.places = window(np, np.arange(self.before.size), shape, *own)
        self.description = f"{self.dtype} {shape} {own}"
        if operand is not None:
            self.operand = window(xp, self.buffer, operand.shape, *other)
            self.description += f", in one buffer with an operand at {other}"

    def assert_untouched(self):
        assert is_same(on_host(self.buffer), on_host(self.before)), "out was written to"

    @np.errstate(all="ignore")
    def filled(self, expected, mask):
        """What it holds where the op should have written, with the rest as in a new result."""
        after, before = on_host(self.buffer), on_host(self.before)
        mask = np.broadcast_to(True if mask is None else mask, self.places.shape)
        got = np.where(mask, after[self.places], 0)
        after[self.places[mask]] = before[self.places[mask]]
        assert is_same(after, before), "elements beside or masked in out were written to"
        if expected.dtype not in COMPLEXES:
            assert not got.imag.any()
            got = got.real
        sizes = [np.dtype(reference.real(one)).itemsize for one in (self.dtype, expected.dtype)]
        if sizes[0] < sizes[1]:
            coarser = self.dtype if expected.dtype in COMPLEXES else reference.real(self.dtype)
            expected = expected._replace(dtype=coarser)
        return got.astype(expected.dtype), expected


def set_aside_halves(dtypes, own):
    """Neither half type holds the other, so that rounding to both has no one error bound."""
    return [dtype for dtype in dtypes if own not in HALVES or dtype not in HALVES]


class Trial:
    def __init__(self, draws, name):
        self.draws, self.xp, self.name = draws, draws.xp, name
        self.default = default_float(draws.xp)
        self.takes_out = name in TAKING_OUT and not compat.is_jax_namespace(draws.xp)
        self.changes_table = name == "scatter_add"
        self.notes = []  # (name, value, how it was passed), to print if the case fails

    def __str__(self):
        def line(key, value, how):
            if not isinstance(value, np.ndarray):
                return f"  {key}: {value!r} {how}"
            shown = np.array2string(value, separator=", ", threshold=40, floatmode="unique")
            return f"  {key}: {value.dtype} {value.shape} {how}\n{shown}"

        return "\n".join([self.name, *(line(*note) for note in self.notes)])

    def check(self, *args, op=None, define=None, is_refused=False, **keywords):
        """Call the op on NumPy arguments, moved to the namespace. Returns results on the host.

        `op` and `define` stand in for the op and its reference. If `is_refused`, an id is bad.
        """
        draws, xp, op = self.draws, self.xp, op or getattr(ao, self.name)
        arguments = dict(enumerate(args)) | keywords
        with np.errstate(all="ignore"):
            define = define or getattr(reference, self.name)
            expected = as_many(define(*args, default=self.default, **keywords))
        given, outs = {}, []
        if self.takes_out and not keywords.get("sparse") and draws.chance(0.4):
            wanted = expected[:-1] if self.name == "clip_by_global_norm" else expected
            outs = [self._out(one, arguments, given) for one in wanted]
        unshared = {
            key: self._place(key, one) for key, one in arguments.items() if key not in given
        }
        given |= unshared
        is_updated = self.changes_table and not is_refused
        before = {key: memory(one) for key, one in unshared.items() if key != 0 or not is_updated}
        if outs:
            given["out"] = outs[0].array if len(expected) == 1 else tuple(o.array for o in outs)
        positional = [given.pop(position) for position in range(len(args))]

        if is_refused:
            with pytest.raises(IndexError, match=f"{self.name}: ids"):
                self.call(op, *positional, **given)
            results = ()
            for out in outs:
                out.assert_untouched()
        else:
            results = self.call(op, *positional, **given)
            assert len(results) == len(expected)
            for position, (result, one) in enumerate(zip(results, expected, strict=True)):
                if position < len(outs):
                    assert result is outs[position].array, "out was not returned"
                    mask = self._mask_of_out(position, args, keywords)
                    self._compare(np, *outs[position].filled(one, mask))
                else:
                    self._compare(xp, result, one)
        for key, held in before.items():
            assert memory(unshared[key]) == held, f"argument {key} was written to"
        return [on_host(result) for result in results]

    def call(self, op, *args, **keywords):
        return as_tuple(op(*args, **keywords))

    def _mask_of_out(self, position, args, keywords):
        """Where it is false, `out` keeps what it held. A sum is written everywhere."""
        is_elementwise = self.name.endswith("_grad") or self.name == "normalize"
        if self.name == "cos_sim_grad":
            sides = reference.lined_up(*args[:2], keywords["axis"])
            is_elementwise = args[position].shape == np.broadcast_arrays(*sides)[0].shape
        return keywords.get("where") if is_elementwise else None

    def _out(self, expected, arguments, given):
        alike = [
            key
            for key, value in arguments.items()
            if isinstance(value, np.ndarray) and value.dtype == expected.dtype and key not in given
        ]
        key = self.draws.pick(alike) if alike and self.draws.chance(0.5) else None
        out = Out(self.draws, expected, arguments.get(key))
        if key is not None:
            given[key] = out.operand
            self.notes.append((key, arguments[key], "shares memory with the next"))
        self.notes.append(("out", out.description, ""))
        return out

    def _place(self, key, value):
        if not isinstance(value, np.ndarray):
            self.notes.append((key, value, ""))
            return value
        draws, xp, is_table = self.draws, self.xp, (self.name, key) == ("scatter_add", 0)
        is_ids = key == 1 and self.name.startswith(("embedding", "scatter"))
        if (is_ids or key in ("where", "mask", "indptr", "exclude")) and draws.chance(0.25):
            xp = np
            if value.size and draws.chance(0.4):
                self.notes.append((key, value, "as a list"))
                return value.tolist()
        layout = draws.pick(OWN_LAYOUTS)
        if compat.is_numpy_namespace(xp) and value.dtype != "bfloat16" and draws.chance(0.1):
            layout = "misaligned" if is_table else draws.pick(HOST_LAYOUTS)
        repeats = value.size and 0 in value.strides and not is_table
        self.notes.append((key, value, layout + " and broadcast" * bool(repeats)))
        stored = value[tuple(slice(None if s else 1) for s in value.strides)] if repeats else value
        array = FORMS[layout](stored.copy()) if layout in FORMS else lay_out(xp, stored, layout)
        return xp.broadcast_to(array, value.shape) if repeats else array

    @np.errstate(all="ignore")
    def _compare(self, xp, result, expected):
        if expected.dtype in REALS + COMPLEXES:
            expected = allowances.at_the_ends_of_the_range(
                expected, has_subnormals=self.draws.has_subnormals
            )
        assert_accurate(xp, result, expected, computed_by=self.xp)
