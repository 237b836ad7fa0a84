"""Static types. Inside the package an array is `Any`, as the Array API standard has no types.

A public op takes `ArrayLike[ArrayT]` and returns `ArrayT`. The first three protocols match the
arrays of other libraries and name the class of their results, without importing those libraries.
Data that counts as NumPy's matches none of them, so `ArrayT` then takes its default. No operand
should match two kinds, as a type checker couldn't choose between them.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # only type checkers need the defaults
    ArrayT = TypeVar("ArrayT", default=NDArray[Any])
    FieldT = TypeVar("FieldT", default=Any, covariant=True)  # the field type of a named tuple
else:
    ArrayT, FieldT = TypeVar("ArrayT"), TypeVar("FieldT", covariant=True)


class TorchArray[T](Protocol):
    def contiguous(self) -> T: ...  # a plain tensor, even from a Parameter


class StandardArray[T](Protocol):
    """An Array API array, such as JAX's. NumPy's don't match: their `api_version` is a Literal."""

    def __array_namespace__(self, *, api_version: str | None) -> Any: ...
    def __dlpack__(self) -> Any: ...  # which keeps Dask's arrays out
    def to_device(self, device: Any, /) -> T: ...


class DaskArray[T](Protocol):
    """A Dask array. Its methods are untyped, so `__class__` supplies the type of the result."""

    @property  # type: ignore[misc]
    def __class__(self) -> type[T]: ...  # type: ignore[override]
    def rechunk(self) -> Any: ...
    def map_overlap(self, function: Any, depth: Any, /) -> Any: ...


class LabelledData(Protocol):
    """A container from pandas, xarray, polars or Arrow."""

    def to_numpy(self) -> Any: ...


class StoredData(Protocol):
    """An array stored in HDF5 or zarr."""

    @property
    def attrs(self) -> Any: ...


type ArrayOf[T] = TorchArray[T] | StandardArray[T] | DaskArray[T] | NDArray[Any]
type ArrayLike[T] = ArrayOf[T] | np.generic | complex | Sequence[Any] | LabelledData | StoredData

type Array = Any
type Namespace = Any
type Shape = tuple[int, ...]
type Axes = tuple[int, ...]
type Bounds = Literal["raise", "zero"]
type Sparse = bool | Literal["padded"]
type Mode = Literal["sum", "mean", "max"]

NO_ROW = -1  # marks padding in an index of rows
