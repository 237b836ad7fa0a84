"""Shortcuts for CuPy's arrays."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import cupy
from cupy.cuda import get_current_stream
from cupy.cuda.runtime import getDevice

from arrayops._base.dtypes import DType
from arrayops._base.typing import Array, Shape
from arrayops._cuda.runtime.entry import is_capturing
from arrayops._cuda.runtime.memory import address_of
from arrayops._plan import Plan
from arrayops._shortcuts.calls import Shortcuts
from arrayops._shortcuts.shortcut import TakeShortcut


class _Cupy:
    classes = frozenset({cupy.ndarray})
    layout_of: Any = attrgetter("shape", "strides", "dtype", "data.device_id")
    address_of: Any = address_of

    def context(self) -> tuple[Any, ...]:
        stream = get_current_stream(device := getDevice())
        return () if is_capturing(stream) else (device, stream.ptr)

    def viewer(self, plan: Plan) -> Callable[[Array], Array]:
        return lambda x: x

    def maker(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        return partial(cupy.ndarray, shape, dtype.numpy)

    def with_autograd(
        self, shortcut: TakeShortcut, plan: Plan, arrays: list[Array]
    ) -> TakeShortcut:
        return shortcut


SHORTCUTS = Shortcuts(_Cupy())
