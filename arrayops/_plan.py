"""An op's record, and one call of it once its arguments have been checked."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from arrayops._base.dtypes import DType
from arrayops._base.libraries import NUMPY
from arrayops._base.results import Result
from arrayops._base.sketch import Sketch
from arrayops._base.typing import Array, Axes, Mode, Namespace, Shape, Sparse
from arrayops._checks import trees
from arrayops._checks.bags import Bags
from arrayops._checks.call import Call
from arrayops._checks.exclusions import Exclusions
from arrayops._checks.ids import Lookup
from arrayops._checks.leaves import Leaves
from arrayops._checks.searches import require_room

# What an op needs of an `out` to write straight into it. Any other `out` gets a copy of the result.
type Writing = Literal[
    "over_input",  # `out` overlaps no input, or lies exactly on one and is not a reduction
    "apart",  # `out` overlaps no input
    "rows",  # `out` overlaps no input, and can be viewed as a matrix
    "table",  # `out` is the table that the op updates
    "leaves",  # `out` is a leaf that the tree's checks have cleared for writing
    "never",
]

type Convert = Callable[[Array], Array]
type Run = Callable[["Plan"], Sequence[Array]]


class Derivative(NamedTuple):
    """An op's backward pass, made of the `*_grad` ops."""

    gradients: Callable[[Any, Array], Sequence[Any]]  # called with the plan and `dout`
    inputs: int = 1  # how many of the plan's arrays, from the first on, get a gradient
    is_linear: bool = False  # linear in the first array, so the gradient needn't read that array


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    """The ways to run an op. Each takes a Plan, and returns a list of arrays."""

    operands: tuple[str, ...]  # the names of the plan's arrays
    formula: Callable[..., Sequence[Array]]  # called as `formula(steps, plan)`
    kernel: str  # names a function of `_cuda`, which is loaded on first use
    splitter: str  # names a function of `_dask`, which is loaded on first use
    on_block: Callable[[Any], Any]  # given the plan, returns what Dask tasks call on blocks
    writing: Writing = "apart"
    on_stored: Callable[..., Sequence[Array]] | None = None  # a function of `_stored`
    # Hands the call to another op, in place of the formula and the kernel.
    via: Callable[[Any], Sequence[Array]] | None = None
    derivative: Derivative | None = None  # without one, autodiff goes through the formula


class RowOps(NamedTuple):
    """The public ops that Dask tasks call to carry out an op with ids."""

    embedding: Callable[..., Any]
    embedding_grad: Callable[..., Any]
    scatter_add: Callable[..., Any]
    on_bags: Any = None  # the op itself, if it takes bags


@dataclass
class Plan:
    """One checked call of an op.

    Plans have no `__slots__`, because `converted` copies a `__dict__` much faster.
    """

    op: Op
    call: Call
    arrays: Sequence[Array]  # None stands for an operand that is absent, or is not read
    results: Sequence[Result]
    working: Any  # the DType of the arithmetic, or None if there is none
    axes: Axes = ()  # the axes that each vector lies along
    mask: Array | None = None
    number: float = 0.0  # eps, alpha or max_norm

    def inputs(self) -> Iterable[tuple[str, Array]]:
        """Every array that the call reads, with its name."""
        named = *zip(self.op.operands, self.arrays, strict=True), *self.companions()
        return [pair for pair in named if pair[1] is not None]

    def companions(self) -> Iterable[tuple[str, Array | None]]:
        """The masks and ids, which are not numbers to compute with."""
        return (("where", self.mask),)

    def every_array(self) -> list[Array]:
        """Every array that the call reads or writes, with None for any that is absent."""
        every = [*self.arrays] if self.arrays[0] is not None else [*self.arrays, self.call.first]
        for _, x in self.companions():
            every.append(x)
        for result in self.results:
            every.append(result.out)
        return every

    def all_results(self) -> Sequence[Result]:
        return self.results

    @property
    def keepdims(self) -> bool:
        """Whether a reduction's result keeps the reduced axes, with length 1."""
        return len(self.results[0].shape) == max([len(x.shape) for x in self.arrays])

    def is_linear(self) -> bool:
        return self.op.derivative is not None and self.op.derivative.is_linear

    def waits(self, *, in_kernels: bool) -> Iterator[str]:
        """Why the call would wait for the GPU that its arrays are on."""
        return iter(())

    def converted(self, convert: Convert, xp: Namespace) -> Self:
        """A copy of the plan with `convert` applied to each array, giving arrays of `xp`.

        Ids that were given on the host stay as they are.
        """
        new = object.__new__(type(self))
        new.__dict__ = self.__dict__.copy()
        new.arrays = arrays = [x if x is None else convert(x) for x in self.arrays]
        first = arrays[0] if self.call.first is self.arrays[0] else convert(self.call.first)
        new.call = Call(self.call.op, xp, "", first, first)
        new.mask = mask = None if self.mask is None else convert(self.mask)
        if mask is not None or self.results[0].out is not None or self.results[-1].out is not None:
            new.results = [
                one._replace(
                    out=None if one.out is None else convert(one.out),
                    mask=None if one.mask is None else mask,
                )
                for one in self.results
            ]
        new._convert_companions(convert, xp)
        return new

    def _convert_companions(self, convert: Convert, xp: Namespace) -> None:
        pass


@dataclass(kw_only=True)
class TablePlan(Plan):
    """A call with ids. The table is `arrays[0]`, or only `call.first` if it isn't read."""

    lookup: Lookup
    bags: Any = None  # Bags
    mode: Mode = "sum"
    sparse: Sparse = False  # whether the call gives values and then ids, and not a whole gradient
    sparse_grad: bool = False  # whether the op's backward pass gives a sparse gradient
    # Allocates a sparse result's values, given their shape and dtype, once the row count is known.
    room: Callable[[Shape, DType], Array] | None = None

    @property
    def sparse_rows(self) -> int | None:
        """How many rows a sparse result has, unless that depends on the values of the ids."""
        return math.prod(self.lookup.ids.shape) if self.sparse == "padded" else None

    def is_linear(self) -> bool:
        return self.mode != "max" and Plan.is_linear(self)

    def companions(self) -> Iterable[tuple[str, Array | None]]:
        return ("ids", self.lookup.ids), ("indptr", self.bags and self.bags.indptr)

    def waits(self, *, in_kernels: bool) -> Iterator[str]:
        bags: Bags | None = self.bags
        if self.lookup.checks_on_device:
            yield 'ids are checked; bounds="zero" avoids this'
        if bags and bags.xp is not NUMPY and (self.lookup.raises or not in_kernels):
            yield "indptr is checked" + '; bounds="zero" avoids this' * in_kernels
        if self.sparse is True:
            yield 'sparse=True must learn how many rows there are; sparse="padded" avoids this'

    def _convert_companions(self, convert: Convert, xp: Namespace) -> None:
        old = self.lookup
        if old.xp is not NUMPY:
            self.lookup = Lookup(convert(old.ids), xp, old.rows, old.padding, old.raises)
        if self.bags and self.bags.xp is not NUMPY:
            self.bags = self.bags._replace(indptr=convert(self.bags.indptr), xp=xp)


@dataclass(kw_only=True)
class SearchPlan(Plan):
    """A top-k search. `arrays` holds the table and a matrix of queries.

    `mask` is a matrix, with one row for all queries or a row for each.
    """

    k: int
    rough: DType  # the dtype of the rough scores
    exclusions: Exclusions | None
    is_cosine: bool  # or else the score is the dot product
    sketch: Sketch | None

    def companions(self) -> Iterator[tuple[str, Array | None]]:
        yield "mask", self.mask
        yield "exclude", self.exclusions and self.exclusions.ids

    def waits(self, *, in_kernels: bool) -> Iterator[str]:
        if self.exclusions and self.exclusions.xp is not NUMPY:
            yield "exclude is checked; a mask avoids this"

    def _convert_companions(self, convert: Convert, xp: Namespace) -> None:
        if self.exclusions and self.exclusions.xp is not NUMPY:
            self.exclusions = self.exclusions._replace(ids=convert(self.exclusions.ids), xp=xp)


@dataclass(kw_only=True)
class PairsPlan(Plan):
    """A search for pairs. `arrays` holds y as the table and x as the queries.

    `number` is the threshold. The results' length depends on the data, so their shapes say 0.
    """

    rough: DType
    is_triangle: bool  # whether y is x, and only pairs with row < column count
    max_pairs: int

    def require_room(self, count: int) -> None:
        require_room(self.max_pairs, count)

    def waits(self, *, in_kernels: bool) -> Iterator[str]:
        yield "it must learn how many pairs there are"


@dataclass(kw_only=True)
class TreePlan(Plan):
    """A call on a tree of arrays. `arrays` holds the leaves, and the last result is their norm.

    A model has hundreds of leaves, so `results` lists the clipped ones only if there is an `out`.
    """

    leaves: Leaves
    clipped: Any = None  # the Leaves that have a result
    staged: Sequence[int] = ()  # positions of the results whose `out` overlaps another leaf
    norm: Array | None = None  # if it is known already
    limit: Array | None = None  # `max_norm`, if it is an array that can't be read without a wait

    def inputs(self) -> Iterator[tuple[str, Array]]:
        return zip(trees.leaf_names(self.leaves.tree, "arrays"), self.arrays, strict=True)

    def companions(self) -> Iterator[tuple[str, Array | None]]:
        yield "max_norm", self.limit
        yield from (("ids", ids) for ids in self.leaves.unchecked_ids)

    def all_results(self) -> Sequence[Result]:
        if self.clipped is None or len(self.results) > 1:
            return self.results
        floating = self.call.floating_dtype
        return [*(Result(x.shape, floating(x), None) for x in self.clipped.values), *self.results]

    def _convert_companions(self, convert: Convert, xp: Namespace) -> None:
        old = self.leaves
        self.leaves = old.holding(self.call, list(self.arrays))
        if old.unchecked_ids:
            self.leaves = self.leaves._replace(unchecked_ids=list(map(convert, old.unchecked_ids)))
        if self.clipped is old:
            self.clipped = self.leaves
        elif self.clipped is not None:
            self.clipped = self.clipped.holding(self.call, list(map(convert, self.clipped.values)))
        self.norm = None if self.norm is None else convert(self.norm)
        self.limit = None if self.limit is None else convert(self.limit)
