"""Compile the kernels with NVRTC, which needs no GPU. `pytest --nvrtc` runs this.

The library's own planners choose the instantiations, from descriptions of arrays: each kernel
with every dtype, load width and direction, and every pair of dtypes in the usual layout.
"""

import itertools
import re
from collections import defaultdict

import pytest

from arrayops._core.dtypes import (
    BOOL,
    DTYPES,
    FLOAT32,
    FLOAT64,
    INT64,
    accumulator,
    can_store,
    promote,
    real_part,
)

ALL = list(DTYPES.values())
FLOATING = [dtype for dtype in ALL if dtype.is_floating]
INTEGERS = [dtype for dtype in ALL if dtype.is_integer]
NOT_COMPLEX = [dtype for dtype in ALL if not dtype.is_complex]
# Rows of these lengths take loads of 1, 2, 4, 8 and 16 elements, and then few loads.
LENGTHS = [1001, 1002, 1004, 1000, 1008, 2, 3]
USUAL = 1008
ROWS = 70_000  # enough for a second pass


@pytest.fixture(autouse=True)
def _only_when_asked(request):
    if not request.config.getoption("nvrtc"):
        pytest.skip("needs --nvrtc")


def floating(dtype):
    return dtype if dtype.is_floating else FLOAT64


def array(dtype, *shape):
    from arrayops._cuda.layout import dense

    return dense(dtype, shape)


def in_a_kernel(preamble, body):
    """CuPy generates the loop around these kernels, and can't without a GPU."""
    return f"{preamble}__global__ void entry(char* p) {{ {body}; }}"


def elementwise_source(op, dtypes, widths, has_scalar, keep):
    from arrayops._cuda.elementwise import kernel

    made = kernel(op, dtypes, widths, has_scalar, keep)
    items = [
        f"auto& {param.name} = ((arrayops::WordOf<{dtype.itemsize * width}>::Type*)p)[{index}];"
        for index, (param, dtype, width) in enumerate(
            zip(made.in_params + made.out_params, dtypes, widths, strict=True)
        )
    ]
    return in_a_kernel(made.preamble, "".join(items) + made.operation)


def reduction_source(made):
    return in_a_kernel(
        made.preamble,
        f"using R = {made.reduce_type}; const uint4 first = *(uint4*)p, second = ((uint4*)p)[1];"
        f"R a = {made.identity}, b = {made.map_expr}, &result = *(R*)p;"
        f"a = {made.reduce_expr}; {made.post_map_expr}",
    )


def reduction_kernels(op, result, inputs, lengths):
    """`inputs` are the dtypes of arrays of one shape."""
    from arrayops._cuda import reduce

    for length, axis in itertools.product(lengths, (0, 1)):
        out = array(result, (length, ROWS)[axis])
        operands = [array(dtype, ROWS, length) for dtype in inputs]
        yield from (one.launch.kernel.code for one in reduce.plan(op, out, (axis,), *operands))


def masked_reduction_kernels(op, result, dtype):
    yield from reduction_kernels(op, result, [dtype], LENGTHS)
    yield from reduction_kernels(op.wrapped("Masked"), result, [dtype, BOOL], [USUAL, 1001])


def elementwise_kernels(op, x, other, result, every_form):
    widest = 16 // max(x.itemsize, other.itemsize, result.itemsize)
    widths = [width for width in (1, 2, 4, 8, 16) if width <= widest] if every_form else [widest]
    for width in widths:
        yield elementwise_source(op, (x, other, result), (width,) * 3, False, None)
    if every_form:
        yield elementwise_source(
            op, (x, accumulator(other), result), (widest, 1, widest), True, None
        )
        for keep in (False, True):
            yield elementwise_source(op, (x, other, BOOL, result), (widest,) * 4, False, keep)


def abs_kernels():
    from arrayops._cuda.abs import abs_op

    for x, other in itertools.product(ALL, ALL):
        is_usual = other is real_part(x)
        result = promote(x, other) if x.is_integer and other.is_integer else floating(x)
        if not other.is_complex:
            yield from elementwise_kernels(abs_op("AbsGrad", result), x, other, result, is_usual)
        result = real_part(floating(x))
        yield from elementwise_kernels(
            abs_op("AbsDoubleGrad", result), x, other, result, other is x
        )


def cast_kernels():
    from arrayops._cuda.elementwise import COPY

    for source, target in itertools.product(ALL, ALL):
        if can_store(source, target):
            width = 16 // max(source.itemsize, target.itemsize)
            yield elementwise_source(COPY, (source, target), (width,) * 2, False, None)
            yield elementwise_source(COPY, (source, BOOL, target), (1,) * 3, False, True)


def norm_kernels():
    from arrayops._cuda.norms import block_kernel, grad_op, norm_op, squares

    for x in ALL:
        real = accumulator(real_part(floating(x)))
        yield from masked_reduction_kernels(norm_op(real, real), real, x)
        yield from reduction_kernels(norm_op(real, squares(real)), squares(real), [x], [USUAL])
        for result in (dtype for dtype in FLOATING if not dtype.is_complex):
            yield reduction_source(block_kernel(x, accumulator(result)))
            yield from reduction_kernels(norm_op(accumulator(result), result), result, [x], [USUAL])
        for dout in NOT_COMPLEX:
            result = floating(x)
            yield from elementwise_kernels(grad_op(result), x, dout, result, dout is real)


def sum_kernels():
    from arrayops._cuda.sums import sum_op

    def working(result):
        widest = DTYPES["uint64"] if result.kind == "u" else INT64
        return accumulator(result) if result.is_floating else widest

    for x in ALL:
        yield from masked_reduction_kernels(sum_op(working(x), working(x)), working(x), x)
        for result in (dtype for dtype in FLOATING + INTEGERS if can_store(x, dtype)):
            yield from reduction_kernels(sum_op(working(result), result), result, [x], [USUAL])


def cosine_kernels():
    from arrayops._cuda.cosine import cosine_op, plan_fused, plan_general

    usual = [dtype for dtype in NOT_COMPLEX if dtype.is_floating or dtype.name == "int8"]
    pairs = {(x, x) for x in NOT_COMPLEX} | set(itertools.product(usual, usual))
    for x, y in pairs:
        result = promote(floating(x), floating(y))
        real = accumulator(result)
        lengths = LENGTHS if x is y and x in usual else [USUAL]
        yield from reduction_kernels(cosine_op(real, result), result, [x, y], lengths)
        for length, y_rows in itertools.product(lengths, (ROWS, 1)):
            sides = [(x, ROWS, length), (y, y_rows, length)]
            operands = [array(*side) for side in sides] + [array(result, ROWS, 1)]
            operands += [array(floating(dtype), *shape) for dtype, *shape in sides]
            fused = plan_fused(real, (ROWS, length), 1, *operands)
            yield fused.launch.kernel.code
            _, *stages = plan_general(real, (ROWS, length), 1, *operands)
            yield from (
                one.launch.kernel.code for one in itertools.chain(fused.partial_sum, *stages)
            )


def embedding_kernels():
    from arrayops._cuda import segments
    from arrayops._cuda.embedding import plan_gather, plan_keys

    keys = [segments.key_dtype(rows) for rows in (1, 2**16, 2**32)]
    for ids in INTEGERS:
        for length in LENGTHS:
            yield plan_gather(array(DTYPES["int8"], 5, length), 0, ids, 9, -1).kernel.code
        yield from (plan_keys(ids, key, 9, 5, -1).kernel.code for key in keys)
    for result, dout in itertools.product(FLOATING, ALL):
        if can_store(dout, result):
            for length in LENGTHS if dout is result else [USUAL]:
                for key in keys if dout is FLOAT32 else keys[:1]:
                    plan = segments.plan(array(result, 5, length), array(dout, 9, length), key)
                    yield from (plan.mark_spans.kernel.code, plan.result.kernel.code)


def programs(sources, each=100):
    """Kernels of one file, many to a program, which saves parsing that file for each."""
    by_file = defaultdict(list)
    for source in sorted(set(sources)):
        shared, own = re.split(r"\n(?=using (?:Kernel|Op) = )", source)
        by_file[shared].append(own.replace('extern "C" ', ""))
    for shared, kernels in by_file.items():
        for start in range(0, len(kernels), each):
            # Each kernel gets a namespace that sees the shared code and its own declarations.
            opening = "namespace arrayops { using namespace ::arrayops;"
            spaces = (
                f"namespace k{index} {{ {opening}\n{own}}}\n"
                for index, own in enumerate(kernels[start : start + each])
            )
            yield shared + "}\n" + "".join(spaces)


@pytest.mark.parametrize("architecture", ["sm_60", "sm_120"])
@pytest.mark.parametrize(
    "family",
    [abs_kernels, cast_kernels, norm_kernels, sum_kernels, cosine_kernels, embedding_kernels],
)
def test_kernels_compile_without_a_warning(family, architecture):
    from cuda.bindings import nvrtc

    from arrayops._cuda.launch import OPTIONS

    assert nvrtc.nvrtcVersion()[1] == 12
    options = [option.encode() for option in (*OPTIONS, "-ftz=true", f"-arch={architecture}")]
    options.append(b"-Wno-deprecated-gpu-targets")
    sizes = []
    for source in programs(family()):
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"arrayops.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        assert (status, log[:3000].decode().strip("\0")) == (nvrtc.nvrtcResult.NVRTC_SUCCESS, "")
        sizes.append(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcDestroyProgram(program)
    assert min(sizes) > 0
