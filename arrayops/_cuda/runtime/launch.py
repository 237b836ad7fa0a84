"""From a CUDA template and a launch shape to something that can be called."""

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib.resources import files
from threading import Thread, local
from typing import Any, NamedTuple

import cupy
import numpy as np

from arrayops._cuda.runtime.cards import HopperKernel, SharedMemoryKernel
from arrayops._cuda.runtime.dry_runs import current_dry_run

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
    """A source file and some lines after it, in a namespace of their own.

    The file's path, and the paths that it includes, are relative to `_cuda`.
    """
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
        text = files("arrayops._cuda").joinpath(name).read_text(encoding="utf-8")
        return re.sub(r'^#include "(.+)"$', lambda match: read(match[1]), text, flags=re.MULTILINE)

    return read(file)


def kernel_name(instantiation: str) -> str:
    """What profilers show: the kernel's and its op's names."""
    return "_".join(["arrayops", *re.findall(r"\b[A-Z]\w+", instantiation)[:3]])


class Step(NamedTuple):
    """One launch of a struct that has a `Layout` of int64 and `run(layout, pointers...)`."""

    instantiation: str
    pointers: int
    blocks: int
    block: tuple[int, int]
    layout: tuple[int, ...]
    scratch_bytes: int = 0  # the size of what it writes for the next step, in place of the result
    resident_blocks: int = 0  # blocks that must fit on a multiprocessor; 0 lets the compiler pick
    most_threads: int = BLOCK_THREADS  # in any block that the kernel is launched with
    shared_bytes: int = 0  # of `extern __shared__` memory
    needs_hopper: bool = False
    is_twin: bool = False  # see twins.py


def flat_step(instantiation: str, pointers: int, threads: int, *layout: int) -> Step:
    return Step(
        instantiation, pointers, divide_up(threads, BLOCK_THREADS), (BLOCK_THREADS, 1), layout
    )


def bits_of(number: float) -> int:
    """The bits of a float64 as an integer, since a Layout holds only int64."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


class Launch(NamedTuple):
    """A kernel and all its arguments but the arrays. It runs on the current stream."""

    kernel: Any
    grid: tuple[int, ...]
    block: tuple[int, int]
    layout: Any
    scratch_bytes: int
    shared_bytes: int
    origin: tuple[str, Step]  # the file and the step that it was prepared from

    def __call__(self, *arrays: Any) -> None:
        kernel, grid, block, layout, _, shared_bytes, (_, step) = self
        if not grid[0]:
            return
        if dry_run := current_dry_run():
            dry_run.launch(self, _packed(step.layout), *arrays)
        else:
            kernel(grid, block, (layout, *arrays), shared_mem=shared_bytes)

    def bound(self, layout: bytes, *arrays: Any) -> Callable[[], object]:
        """A launch with another Layout, for which no more Python has to run."""
        if dry_run := current_dry_run():
            return partial(dry_run.launch, self, layout, *arrays)
        return partial(self.kernel, self.grid, self.block, (_by_value(layout), *arrays))


def prepare(
    file: str,
    steps: Sequence[Step],
    ahead: Sequence[Step] = (),
    meanwhile: Callable[[], object] = lambda: None,
) -> list[Launch]:
    """The launches for `steps`, compiled.

    The steps in `ahead` are compiled too, so that a new batch size never waits for the compiler.
    `meanwhile` is called while the kernels compile.
    """
    kernels = [_kernel(file, *_kernel_of(step)) for step in (*steps, *ahead)]
    compile_all(set(kernels), meanwhile)
    return [
        Launch(
            kernel,
            (step.blocks,),
            step.block,
            _by_value(_packed(step.layout)),
            step.scratch_bytes,
            step.shared_bytes,
            (file, step),
        )
        for kernel, step in zip(kernels, steps, strict=False)
    ]


_compiled: set[Any] = set()


class _Compiling(local):
    threads: dict[Any, Thread] | None = None  # by kernel, within `compiling_together`


_compiling = _Compiling()


@contextmanager
def compiling_together() -> Iterator[dict[Any, Thread]]:
    """Kernels that are prepared in here compile side by side, and are ready when it ends."""
    if _compiling.threads is not None:
        yield _compiling.threads
        return
    threads: dict[Any, Thread] = {}
    _compiling.threads = threads
    try:
        yield threads
    finally:
        _compiling.threads = None
        for thread in threads.values():
            thread.join()


def compile_all(kernels: set[Any], meanwhile: Callable[[], object]) -> None:
    device = cupy.cuda.runtime.getDevice()

    def compile_one(kernel: Any) -> None:
        cupy.cuda.runtime.setDevice(device)  # each thread has its own current device
        kernel.compile()
        _compiled.add(kernel)

    # Plain threads, since an executor refuses work once the main thread has ended. If a kernel
    # fails to compile, its launch tries again and raises the error.
    with compiling_together() as threads:
        for kernel in kernels - _compiled - threads.keys():
            thread = Thread(target=compile_one, args=(kernel,))
            thread.start()
            threads[kernel] = thread
        meanwhile()


def _kernel_of(step: Step) -> tuple[Any, ...]:
    """The parts of a step that decide its kernel, as `_kernel` takes them."""
    roomy = HopperKernel if step.needs_hopper else SharedMemoryKernel
    kind = roomy if step.shared_bytes else cupy.RawKernel
    bounds = step.most_threads, step.resident_blocks
    return kind, step.instantiation, step.pointers, len(step.layout), bounds, step.is_twin


@cache
def _kernel(
    file: str,
    kind: Callable[..., Any],
    instantiation: str,
    pointers: int,
    layout_size: int,
    bounds: tuple[int, int],
    is_twin: bool,
) -> Any:
    name = kernel_name(instantiation)
    arguments = [f"p{pointer}" for pointer in range(pointers * (1 + is_twin))]
    parameters = ", ".join(f"char* {argument}" for argument in arguments)
    limits = ", ".join(str(bound) for bound in bounds if bound)
    fields, run = "Kernel::Layout own;", f"Kernel::run(layout.own, {', '.join(arguments)});"
    if is_twin:  # blockIdx.z picks one of two layouts, and one half of the pointers
        chosen = ", ".join(f"blockIdx.z ? p{pointers + k} : p{k}" for k in range(pointers))
        fields = "Kernel::Layout own[2]; int64 blocks[2];"
        run = (
            "if (blockIdx.x < layout.blocks[blockIdx.z])\n"
            f"    Kernel::run(layout.own[blockIdx.z], {chosen});"
        )
    entry = (
        f"using Kernel = {instantiation};\n"
        f"struct Given {{ {fields} }};\n"
        f"static_assert(sizeof(Given) == {8 * layout_size});\n"
        f'extern "C" __global__ void __launch_bounds__({limits})\n'
        f"{name}(const Given layout, {parameters}) {{\n  {run}\n}}"
    )
    return kind(program(file, entry), name, options=OPTIONS)


def _packed(layout: tuple[int, ...]) -> bytes:
    return struct.pack(f"{len(layout)}q", *layout)


def _by_value(layout: bytes) -> Any:
    """Bytes as a struct argument. Left to CuPy, this wrapping would cost 3 µs at every launch."""
    return cupy.cuda.function.CNumpyArray(np.frombuffer(bytearray(layout), f"V{len(layout)}"))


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


def share_out(loads: int, most_each: int) -> tuple[int, int]:
    """The fewest threads (lanes) to share a row's loads, and how many each makes per batch."""
    lanes = min(power_of_two_above(divide_up(loads, most_each)), BLOCK_THREADS)
    batches = max(divide_up(loads, lanes * most_each), 1)
    return lanes, max(divide_up(loads, lanes * batches), 1)
