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
# Rows that take each width of load, ragged ends, several rows to a thread, and strips.
LENGTHS = [1001, 1002, 1004, 1000, 1008, 2, 7, 100_000]
USUAL = 1008
ROWS = 1000
ASKED = set()  # the RawKernels that the planners have asked to have compiled
RAW_ARRAY = """struct Raw {
  char* p;
  DEVICE char& operator[](int) { return *p; }
  DEVICE size_t size() { return *(size_t*)p; }
};"""


@pytest.fixture(autouse=True)
def _plan_without_a_gpu(request, monkeypatch):
    if not request.config.getoption("nvrtc"):
        pytest.skip("needs --nvrtc")
    monkeypatch.setattr(
        "arrayops._cuda.launch.compile_together", lambda kernels, _: ASKED.update(kernels)
    )


def floating(dtype):
    return dtype if dtype.is_floating else FLOAT64


def array(dtype, *shape):
    from arrayops._cuda.layout import dense

    return dense(dtype, shape)


def in_a_kernel(preamble, body):
    """CuPy generates the loop around these kernels, and can't without a GPU."""
    return f"{preamble}__global__ void entry(char* p) {{ {body}; }}"


def elementwise_source(op, *operands):
    from arrayops._cuda.elementwise import plan

    made = plan(op, *operands).kernel
    arguments = [
        f"Raw {param.name}{{p}};" if param.raw else f"auto& {param.name} = *(size_t*)p;"
        for param in made.in_params + made.out_params
    ]
    index = "const int i = threadIdx.x;" if made.out_params[0].raw else ""
    return in_a_kernel(made.preamble + RAW_ARRAY, index + "".join(arguments) + made.operation)


def reduction_source(made):
    return in_a_kernel(
        made.preamble,
        f"using R = {made.reduce_type}; const uint4 first = *(uint4*)p, second = ((uint4*)p)[1];"
        f"R a = {made.identity}, b = {made.map_expr}, &result = *(R*)p;"
        f"a = {made.reduce_expr}; {made.post_map_expr}",
    )


def plan_reductions(op, result, inputs, lengths):
    """`inputs` are the dtypes of arrays of one shape."""
    from arrayops._cuda import reduce

    for length, axis in itertools.product(lengths, (0, 1)):
        out = array(result, (length, ROWS)[axis])
        operands = [array(dtype, ROWS, length) for dtype in inputs]
        reduce.plan(op, out, (axis,), *operands)


def plan_masked_reductions(op, result, dtype):
    plan_reductions(op, result, [dtype], LENGTHS)
    plan_reductions(op.masked(), result, [dtype, BOOL], [USUAL, 1001])


def elementwise_kernels(op, x, other, result, every_form):
    from arrayops._cuda.layout import ON_HOST

    out, x, mask = array(result, 6, 8), array(x, 6, 8), array(BOOL, 6, 8)
    yield elementwise_source(op, out, x, array(other, 6, 8))
    if not every_form:
        return
    shifted, stepped = (*out[:3], result.itemsize), (other, (6, 8), (1024, 32), 0)
    yield elementwise_source(op, shifted, (*x[:3], x[0].itemsize), array(other, 6, 1))
    yield elementwise_source(op, out, x, (accumulator(other), (), (), ON_HOST))
    yield elementwise_source(op, out, x, stepped)
    yield elementwise_source(op, out, x, array(other, 8))
    for wrapper, before in [("ZeroUnless", [mask]), ("KeepUnless", [mask, out])]:
        masked = op._replace(name=f"{wrapper}<{op.name}>")
        yield elementwise_source(masked, out, *before, x, array(other, 6, 8))


def abs_kernels():
    from arrayops._cuda.abs import abs_op

    for x, other in itertools.product(ALL, ALL):
        is_usual = other is real_part(x)
        result = promote(x, other) if x.is_integer and other.is_integer else floating(x)
        if not other.is_complex:
            yield from elementwise_kernels(abs_op("AbsGrad", result), x, other, result, is_usual)
        result = real_part(floating(x))
        op = abs_op("AbsDoubleGrad", result)
        yield from elementwise_kernels(op, x, other, result, other is x)


def cast_kernels():
    from arrayops._cuda.elementwise import COPY

    keeping = COPY._replace(name="KeepUnless<Copy>")
    for source, target in itertools.product(ALL, ALL):
        if can_store(source, target):
            out = array(target, 8)
            yield elementwise_source(COPY, out, array(source, 8))
            yield elementwise_source(keeping, out, array(BOOL, 8), out, array(source, 8))


def norm_kernels():
    from arrayops._cuda.norms import block_kernel, grad_op, norm_op, plan_whole

    for x in ALL:
        real = accumulator(real_part(floating(x)))
        plan_masked_reductions(norm_op(real, real), real, x)
        for result in (dtype for dtype in FLOATING if not dtype.is_complex):
            yield reduction_source(block_kernel(x, accumulator(result)))
            plan_whole(array(x, 2**26 + 5), result)
        for dout in NOT_COMPLEX:
            result = floating(x)
            yield from elementwise_kernels(grad_op(result), x, dout, result, dout is real)


def sum_kernels():
    from arrayops._cuda.sums import sum_op

    def working(result):
        widest = DTYPES["uint64"] if result.kind == "u" else INT64
        return accumulator(result) if result.is_floating else widest

    for x in ALL:
        plan_masked_reductions(sum_op(working(x), working(x)), working(x), x)
        for result in (dtype for dtype in FLOATING + INTEGERS if can_store(x, dtype)):
            plan_reductions(sum_op(working(result), result), result, [x], [USUAL])


def cosine_kernels():
    from arrayops._cuda import reduce
    from arrayops._cuda.cosine import cosine_op, plan_gradient

    usual = [dtype for dtype in NOT_COMPLEX if dtype.is_floating or dtype.name == "int8"]
    for x, y in {(x, x) for x in NOT_COMPLEX} | set(itertools.product(usual, usual)):
        dtypes = floating(x), floating(y)
        result = promote(*dtypes)
        op = cosine_op(accumulator(result), result)
        lengths = LENGTHS if x is y and x in usual else [USUAL]
        forms = [(length, rows, 1) for length in lengths for rows in (ROWS, 1)]
        for length, y_rows, axis in [*forms, (USUAL, ROWS, 0), (1001, ROWS, 0)]:
            sides = [array(x, ROWS, length), array(y, y_rows, length)]
            pairs = array(result, *((1, length), (ROWS, 1))[axis])
            reduce.plan(op, pairs, (axis,), *sides)
            gradients = [array(floating(dtype), *shape) for dtype, shape, *_ in sides]
            plan_gradient((ROWS, length), axis, True, *dtypes, *sides, pairs, *gradients)
        short = [array(dtype, 8, USUAL) for dtype in (x, y, floating(x), floating(y))]
        plan_gradient((8, USUAL), 0, False, *dtypes, *short[:2], array(result), *short[2:])
        # Every row against every row.
        sides = [array(x, ROWS, 1, USUAL), array(y, ROWS, USUAL)]
        gradients = [array(floating(dtype), *shape) for dtype, shape, *_ in sides]
        plan_gradient((ROWS, ROWS, USUAL), 2, False, *dtypes, *sides, array(result), *gradients)


def embedding_kernels():
    from arrayops._cuda import embedding, segments

    def gradient(result, dout, ids, rows=5, length=USUAL):
        segments.plan(array(result, rows, length), array(dout, 9, length), ids, -1)

    for ids in INTEGERS:
        for length in LENGTHS:
            embedding.plan(array(DTYPES["int8"], 5, length), 0, ids, 9, -1)
        for rows in (5, 2**16, 2**32):
            gradient(FLOAT32, FLOAT32, ids, rows)
    for result, dout in itertools.product(FLOATING, ALL):
        if can_store(dout, result):
            for length in LENGTHS if dout is result else [USUAL]:
                gradient(result, dout, INT64, length=length)


def programs(texts, each=50):
    """Kernels of one file, many to a program, which saves parsing that file for each."""
    by_file = defaultdict(list)
    for source in sorted(set(texts)):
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


@pytest.mark.parametrize(
    "family",
    [abs_kernels, cast_kernels, norm_kernels, sum_kernels, cosine_kernels, embedding_kernels],
)
def test_kernels_compile_without_a_warning(family):
    from cuda.bindings import nvrtc

    from arrayops._cuda.launch import OPTIONS

    assert nvrtc.nvrtcVersion()[1] == 12
    sizes = []
    ASKED.clear()
    texts = list(family() or ())  # those that CuPy would wrap
    texts += [kernel.code for kernel in ASKED]
    for source, architecture in itertools.product(programs(texts), ["sm_60", "sm_120"]):
        flags = (*OPTIONS, "-ftz=true", f"-arch={architecture}")
        options = [flag.encode() for flag in flags]
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"arrayops.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        complaints = re.sub(r"nvrtc: warning: Architectures prior .*\n|\0", "", log.decode())
        assert not complaints, complaints[:3000]
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
        sizes.append(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcDestroyProgram(program)
    assert min(sizes) > 0
