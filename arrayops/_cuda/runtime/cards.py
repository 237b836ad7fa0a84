"""What a card offers, and the kernels that need more of it than a plain RawKernel gets."""

from functools import cache
from typing import Any, NamedTuple

import cupy

HOPPER_TARGET = "sm_90a"


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most shared memory that a block may have
    is_hopper: bool  # such as the H100


@cache
def card_of(device: int) -> Card:
    own = cupy.cuda.Device(device)
    has, is_hopper = own.attributes, own.compute_capability == "90"
    return Card(has["MultiProcessorCount"], has["MaxSharedMemoryPerBlockOptin"], is_hopper)


def hopper_multiprocessors(device: int) -> int:
    """The number of multiprocessors of a Hopper card, or 0 for any other card."""
    card = card_of(device)
    return card.multiprocessors if card.is_hopper else 0


class SharedMemoryKernel:
    """Stands in for a RawKernel, and may be launched with all of the card's shared memory."""

    def __init__(self, code: str, name: str, options: tuple[str, ...]) -> None:
        self.code, self.name, self.options = code, name, options
        self._by_device: dict[int, Any] = {}

    def compile(self) -> Any:
        device = cupy.cuda.runtime.getDevice()
        if device not in self._by_device:
            function = self._load()
            limit = cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            cupy.cuda.driver.funcSetAttribute(function.ptr, limit, card_of(device).shared_bytes)
            self._by_device.setdefault(device, function)  # keep any that another thread stored
        return self._by_device[device]

    kernel = property(compile)  # the current device's function, as on a RawKernel

    def _load(self) -> Any:
        return cupy.RawKernel(self.code, self.name, self.options).kernel

    def __call__(self, *launch: Any, shared_mem: int) -> None:
        self.compile()(*launch, shared_mem=shared_mem)


class HopperKernel(SharedMemoryKernel):
    """Uses the instructions that only Hopper has. CuPy never compiles for those by itself."""

    def _load(self) -> Any:
        module = cupy.cuda.Module()
        module.load(_binary(self.code, (*self.options, f"-arch={HOPPER_TARGET}")))
        return module.get_function(self.name)


def _binary(code: str, options: tuple[str, ...]) -> Any:
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(code, "arrayops.cu", (), ())
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)
