"""From a CUDA template and a launch shape to something that can be called."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import cupy
import numpy as np

BLOCK_THREADS = 256
OPTIONS = ("--std=c++17",)


def template(name: str, *arguments: object) -> str:
    """A C++ template instantiation. Dtypes go by their names, which numbers.cuh declares."""
    spelled = (
        str(argument).lower() if isinstance(argument, bool) else getattr(argument, "name", argument)
        for argument in arguments
    )
    return f"{name}<{', '.join(map(str, spelled))}>"


def program(file: str, declarations: str) -> str:
    """A source file and some lines after it, in a namespace of their own."""
    constants = f"#define BLOCK_THREADS {BLOCK_THREADS}"
    return f"{constants}\nnamespace arrayops {{\n{_joined_source(file)}\n{declarations}\n}}\n"


@cache
def _joined_source(file: str) -> str:
    """The file with its headers pasted in, because CuPy's kernel cache doesn't look into them."""
    seen = set()

    def read(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = files(__package__).joinpath(name).read_text(encoding="utf-8")
        return re.sub(r'^#include "(.+)"$', lambda match: read(match[1]), text, flags=re.MULTILINE)

    return read(file)


def kernel_name(instantiation: str) -> str:
    """What profilers show: the kernel's and its op's names."""
    return "_".join(["arrayops", *re.findall(r"\b([A-Z]\w+)<", instantiation)[:2]])


@cache
def raw_kernel(file: str, instantiation: str, pointers: int, layout_size: int) -> Any:
    """The kernel for a struct that has a `Layout` of int64 and `run(layout, pointers...)`."""
    name = kernel_name(instantiation)
    names = [f"p{index}" for index in range(pointers)]
    entry = (
        f"using Kernel = {instantiation};\n"
        f"static_assert(sizeof(Kernel::Layout) == {8 * layout_size});\n"
        f'extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)\n'
        f"{name}(const Kernel::Layout layout, char* {', char* '.join(names)}) {{\n"
        f"  Kernel::run(layout, {', '.join(names)});\n}}"
    )
    return cupy.RawKernel(program(file, entry), name, options=OPTIONS)


class Launch(NamedTuple):
    """A kernel and all its arguments but the arrays. It runs on the current stream."""

    kernel: Any
    grid: tuple[int]
    block: tuple[int, int]
    layout: Any

    def __call__(self, *arrays: Any) -> None:
        self.kernel(self.grid, self.block, (self.layout, *arrays))


def plan_launch(
    file: str,
    instantiation: str,
    *,
    pointers: int,
    blocks: int,
    block: tuple[int, int] = (BLOCK_THREADS, 1),
    layout: Iterable[int],
) -> Launch:
    values = np.array(list(layout), dtype=np.int64)
    # CuPy passes a host array of one element by value.
    struct = values.view([("values", np.int64, values.shape)])
    return Launch(raw_kernel(file, instantiation, pointers, values.size), (blocks,), block, struct)


def divide_up(total: int, each: int) -> int:
    return -(-total // each)


def power_of_two_above(number: int) -> int:
    """The least power of two that is `number` or more."""
    return 1 << max(number - 1, 0).bit_length()


def row_block(items: int, most: int = BLOCK_THREADS) -> tuple[tuple[int, int], int]:
    """A block with a thread for each of a row's items, and how many such blocks span a row."""
    tiles = max(divide_up(items, most), 1)
    threads = max(divide_up(items, tiles), 1)
    if tiles > 1:
        threads = divide_up(threads, 8) * 8  # so that no two blocks share a sector of memory
    return (threads, BLOCK_THREADS // threads), max(divide_up(items, threads), 1)
