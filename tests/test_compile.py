"""Compile the kernels with NVRTC, which needs no GPU. `pytest --nvrtc` runs this.

The library's own planners choose the instantiations, from descriptions of arrays: each kernel
with every dtype, load width and direction, and every pair of dtypes in the usual layout.
"""

import itertools
import re
from collections import defaultdict

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np
import pytest

from arrayops._base.dtypes import BOOL, DTYPES, FLOAT32, FLOAT64, INT64, can_store, promote

ALL = list(DTYPES.values())
FLOATING = [dtype for dtype in ALL if dtype.is_floating]
INTEGERS = [dtype for dtype in ALL if dtype.is_integer]
NOT_COMPLEX = [dtype for dtype in ALL if not dtype.is_complex]
USUAL_REALS = [dtype for dtype in NOT_COMPLEX if dtype.is_floating or dtype.name == "int8"]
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
        "arrayops._cuda.runtime.launch.compile_all", lambda kernels, _: ASKED.update(kernels)
    )


def test_cupy_has_the_undocumented_names_that_launches_use():
    import cupy

    assert hasattr(cupy.ndarray, "_c_contiguous")
    assert hasattr(cupy.cuda.function, "CNumpyArray")
    assert hasattr(cupy.cuda.driver, "launchKernel")


def floating(dtype):
    return dtype if dtype.is_floating else FLOAT64


def array(dtype, *shape):
    from arrayops._cuda.runtime.layout import dense

    return dense(dtype, shape)


def in_a_kernel(preamble, body):
    """CuPy generates the loop around these kernels, and can't without a GPU."""
    return f"{preamble}__global__ void entry(char* p) {{ {body}; }}"


def elementwise_source(op, *operands):
    from arrayops._cuda.templates.elementwise import plan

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
    from arrayops._cuda.templates import reduce

    for length, axis in itertools.product(lengths, (0, 1)):
        out = array(result, (length, ROWS)[axis])
        operands = [array(dtype, ROWS, length) for dtype in inputs]
        reduce.plan(op, out, (axis,), *operands)


def plan_masked_reductions(op, result, dtype):
    plan_reductions(op, result, [dtype], LENGTHS)
    plan_reductions(op.masked(), result, [dtype, BOOL], [USUAL, 1001])


def elementwise_kernels(op, x, other, result, every_form):
    from arrayops._cuda.runtime.layout import ON_HOST

    out, x, mask = array(result, 6, 8), array(x, 6, 8), array(BOOL, 6, 8)
    yield elementwise_source(op, out, x, array(other, 6, 8))
    if not every_form:
        return
    shifted, stepped = (*out[:3], result.itemsize), (other, (6, 8), (1024, 32), 0)
    yield elementwise_source(op, shifted, (*x[:3], x[0].itemsize), array(other, 6, 1))
    yield elementwise_source(op, out, x, (other.accumulator, (), (), ON_HOST))
    yield elementwise_source(op, out, x, stepped)
    yield elementwise_source(op, out, x, array(other, 8))
    for wrapper, before in [("ZeroUnless", [mask]), ("KeepUnless", [mask, out])]:
        masked = op._replace(name=f"{wrapper}<{op.name}>")
        yield elementwise_source(masked, out, *before, x, array(other, 6, 8))


def abs_kernels():
    from arrayops._cuda.abs import abs_op

    for x, other in itertools.product(ALL, ALL):
        is_usual = other is x.real
        result = promote(x, other) if x.is_integer and other.is_integer else floating(x)
        if not other.is_complex:
            yield from elementwise_kernels(abs_op("AbsGrad", result), x, other, result, is_usual)
        result = floating(x).real
        op = abs_op("AbsDoubleGrad", result)
        yield from elementwise_kernels(op, x, other, result, other is x)


def cast_kernels():
    from arrayops._cuda.templates.elementwise import COPY

    keeping = COPY._replace(name="KeepUnless<Copy>")
    for source, target in itertools.product(ALL, ALL):
        if can_store(source, target):
            out = array(target, 8)
            yield elementwise_source(COPY, out, array(source, 8))
            yield elementwise_source(keeping, out, array(BOOL, 8), out, array(source, 8))


def norm_kernels():
    from arrayops._cuda.norms import block_kernel, grad_op, norm_op, plan_whole

    for x in ALL:
        real = floating(x).real.accumulator
        plan_masked_reductions(norm_op(real, real), real, x)
        for result in (dtype for dtype in FLOATING if not dtype.is_complex):
            yield reduction_source(block_kernel(x, result.accumulator))
            plan_whole(array(x, 2**26 + 5), result, None)
        plan_reductions(norm_op(real, real, 0.0), real, [x], [USUAL])
        for dout in NOT_COMPLEX:
            result = floating(x)
            yield from elementwise_kernels(grad_op(result), x, dout, result, dout is real)


def sum_kernels():
    from arrayops._cuda.templates.sum import sum_op

    def working(result):
        widest = DTYPES["uint64"] if result.kind == "u" else INT64
        return result.accumulator if result.is_floating else widest

    for x in ALL:
        plan_masked_reductions(sum_op(working(x), working(x)), working(x), x)
        for result in (dtype for dtype in FLOATING + INTEGERS if can_store(x, dtype)):
            plan_reductions(sum_op(working(result), result), result, [x], [USUAL])


def cosine_kernels():
    from arrayops._cuda.cosine import cosine_op, plan_gradient
    from arrayops._cuda.templates import reduce

    for x, y in {(x, x) for x in NOT_COMPLEX} | set(itertools.product(USUAL_REALS, USUAL_REALS)):
        dtypes = floating(x), floating(y)
        result = promote(*dtypes)
        op = cosine_op(result.accumulator, result)
        lengths = LENGTHS if x is y and x in USUAL_REALS else [USUAL]
        forms = [(length, rows, 1) for length in lengths for rows in (ROWS, 1)]
        for length, y_rows, axis in [*forms, (USUAL, ROWS, 0), (1001, ROWS, 0)]:
            sides = [array(x, ROWS, length), array(y, y_rows, length)]
            pairs = array(result, *((1, length), (ROWS, 1))[axis])
            reduce.plan(op, pairs, (axis,), *sides)
            gradients = [array(floating(dtype), *shape) for dtype, shape, *_ in sides]
            operands = result.accumulator, (axis,), *sides, pairs, *gradients
            plan_gradient(*operands)
            if x is y and x in USUAL_REALS and length in (USUAL, 7, 100_000):
                mask = array(BOOL, ROWS, length)
                reduce.plan(op.masked(), pairs, (axis,), sides[0], mask, sides[1])
                plan_gradient(*operands, mask, length == USUAL, False)
                plan_gradient(*operands, array(BOOL, ROWS, 1), False, False)
        columns = [array(x, 8, USUAL), array(y, 8, 1)]  # against a single y
        gradients = [array(floating(dtype), *shape) for dtype, shape, *_ in columns]
        plan_gradient(result.accumulator, (0,), *columns, array(result), *gradients)
        short = [array(dtype, 8, USUAL) for dtype in (x, y, floating(x), floating(y))]
        plan_gradient(result.accumulator, (0,), *short[:2], array(result), *short[2:])
        # Every row against every row.
        sides = [array(x, ROWS, 1, USUAL), array(y, ROWS, USUAL)]
        gradients = [array(floating(dtype), *shape) for dtype, shape, *_ in sides]
        operands = result.accumulator, (2,), *sides, array(result), *gradients
        plan_gradient(*operands)
        if x is y:
            plan_gradient(*operands, array(BOOL, ROWS, 1, USUAL), False, False)


def unit_kernels():
    from arrayops._cuda.templates import vectors
    from arrayops._cuda.units import divisor_op, gradient_op

    for x in ALL:
        result = floating(x)
        forms = [(ROWS, USUAL, 1)]
        if x.is_floating:
            forms += [(ROWS, length, 1) for length in (7, 1001, 100_000)]
            forms += [(8, USUAL, 0), (100_000, USUAL, 0), (1, 1001, 1)]
        for *shape, axis in forms:
            own, out, norms = array(x, *shape), array(result, *shape), array(FLOAT32)
            vectors.plan(divisor_op(result), (axis,), own, out)
            vectors.plan(gradient_op(result), (axis,), own, out, out)
            vectors.plan(divisor_op(result, "NormGrad"), (axis,), own, norms, out)
        mask = array(BOOL, *shape)
        vectors.plan(divisor_op(result).masked(False), (axis,), own, mask, out)
        vectors.plan(gradient_op(result).masked(True), (axis,), own, mask, out, out)
        vectors.plan(divisor_op(result, "NormGrad").masked(True), (axis,), own, mask, norms, out)


def matrix_kernels():
    from arrayops._cuda import cosine_matrix

    for x in USUAL_REALS:
        result = floating(x)
        sides, pairs = [array(x, ROWS, USUAL)] * 2, array(result, ROWS, ROWS)
        gradients = [array(result, ROWS, USUAL)] * 2
        for hopper_multiprocessors in (0, 132):
            settings = result.accumulator, hopper_multiprocessors
            cosine_matrix.plan_matrix(*settings, *sides, pairs)
            cosine_matrix.plan_gradient(*settings, *sides, pairs, *gradients)
    narrow = [array(FLOAT32, ROWS, 64)] * 2  # the gradient then splits `dout` as it multiplies
    cosine_matrix.plan_gradient(FLOAT32, 132, *narrow, array(FLOAT32, ROWS, ROWS), *narrow)
    for x, y in [("int8", "float16"), ("int64", "bfloat16"), ("bool", "float32")]:
        sides = [array(DTYPES[name], ROWS, USUAL) for name in (x, y)]
        cosine_matrix.plan_matrix(FLOAT32, 132, *sides, array(DTYPES[y], ROWS, ROWS))


def search_kernels():
    from arrayops._cuda.runtime.cards import Card
    from arrayops._cuda.search import best, threshold
    from arrayops._cuda.search.rough import Sketched
    from arrayops._cuda.search.shortlist import Task

    card = Card(132, 227 << 10, is_hopper=True)

    def plan(table, queries, count=1, k=5, width=USUAL, is_cosine=True, others=()):
        real = promote(queries, table if table.is_floating else queries).accumulator
        task = Task(k, real, is_cosine, card)
        best.plan_chunk(task, 0, array(queries, count, width), array(table, ROWS, width), *others)

    sketch = array(DTYPES["int8"], ROWS, USUAL), array(FLOAT32, 4, ROWS), array(FLOAT32, USUAL)
    for table in [*USUAL_REALS, BOOL, INT64]:
        plan(table, FLOAT32)
    plan(FLOAT32, FLOAT32, count=9, others=(None, array(BOOL, 1, ROWS), array(INT64, 9, 2)))
    plan(FLOAT32, FLOAT64, count=9, k=ROWS)
    plan(DTYPES["float16"], DTYPES["float16"], width=1001, is_cosine=False)
    for is_cosine in (False, True):
        plan(FLOAT32, FLOAT32, is_cosine=is_cosine, others=[Sketched(*sketch)])
    for real, width in [(FLOAT32, USUAL), (FLOAT64, 100_000)]:
        threshold.plan_chunk(
            real, 0.5, False, card, array(real, 1, width), array(real, ROWS, width)
        )


def clipping_kernels():
    from arrayops._cuda import clipping

    natives = tuple(np.dtype(dtype.name) for dtype in ALL)
    ids = tuple(np.dtype(dtype.name) for dtype in INTEGERS)
    for real in (FLOAT32, FLOAT64):
        clipping.plan_norm(natives, ids, (9,) * len(natives + ids), real)
        clipping.plan_norm(natives[:1], (), (9,), real)
        clipping.plan_clip(natives, (9,) * len(natives), real)


def embedding_kernels():
    from arrayops._cuda import embedding, scatter
    from arrayops._cuda.runtime import ids

    def add_rows(target, result, values, id_dtype=INT64, rows=5, length=USUAL):
        working = result.accumulator if result.is_floating else INT64
        operands = array(result, rows, length), array(values, 9, length)
        scatter.plan_scatter(target, *operands, working, None, ids.Ids(id_dtype, 9, rows, 2))

    for id_dtype in INTEGERS:
        ids.plan_check(ids.Ids(id_dtype, 9, 5, -1))
        for length in LENGTHS:
            embedding.plan_gather(array(DTYPES["int8"], 5, length), 0, ids.Ids(id_dtype, 9, 5, 2))
        for rows, target in itertools.product((5, 2**32), ("DENSE", "SPARSE", "PADDED")):
            add_rows(target, FLOAT32, FLOAT32, id_dtype, rows)
    for result, values in itertools.product(FLOATING, ALL):
        if can_store(values, result):
            for length in LENGTHS if values is result else [USUAL]:
                add_rows("DENSE", result, values, length=length)
    for dtype in FLOATING + INTEGERS:
        add_rows("SPARSE", floating(dtype), dtype)
        add_rows("ADD", dtype, dtype)


def bag_kernels():
    from arrayops._cuda import bags, scatter
    from arrayops._cuda.runtime.ids import Ids

    ids = Ids(INT64, 9, 5, 2)
    for edge in INTEGERS:
        bags.plan_check(edge, 3, 9, True)
        bags.plan_bags("SUM", *[array(FLOAT32, 3, 7)] * 2, FLOAT32, None, edge, Ids(edge, 9, 3, -1))
    weights = [None, FLOAT32, DTYPES["int8"], DTYPES["complex64"]]
    for x, weight in itertools.product([*FLOATING, DTYPES["int8"]], weights):
        result = promote(floating(x), floating(weight)) if weight else floating(x)
        working, table, dout = result.accumulator, array(x, 5, USUAL), array(result, 3, USUAL)
        divisor = working if weight and weight.is_complex else working.real
        outs = {"SUM": dout, "MEAN": dout, "DIVISORS": array(divisor, 3, 1)}
        if not weight and not x.is_complex:
            outs |= {"MAX": dout, "WINNERS": array(INT64, 3, USUAL)}
        for mode, out in outs.items():
            for edge in [None] if weight else [None, INT64]:
                bags.plan_bags(mode, table, out, working, weight, edge, ids)
            if out is dout:
                gradient, in_bags = array(floating(x), 5, USUAL), scatter.InBags(mode, weight, 3)
                for target in ["DENSE"] if weight else ["DENSE", "SPARSE", "PADDED"]:
                    scatter.plan_scatter(target, gradient, dout, working, in_bags, ids)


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
    [
        cosine_kernels,
        unit_kernels,
        abs_kernels,
        cast_kernels,
        norm_kernels,
        sum_kernels,
        matrix_kernels,
        search_kernels,
        clipping_kernels,
        embedding_kernels,
        bag_kernels,
    ],
)
def test_kernels_compile_without_a_warning(family):
    from cuda.bindings import nvrtc

    from arrayops._cuda.runtime.cards import HOPPER_TARGET, HopperKernel
    from arrayops._cuda.runtime.launch import OPTIONS

    _, major, minor = nvrtc.nvrtcVersion()
    assert major == 12
    # The oldest card and the newest. To save time, an old NVRTC takes only the newest it knows.
    architectures = ["sm_60", "sm_120"] if minor >= 8 else ["sm_90"]
    sizes = []
    ASKED.clear()
    texts = list(family() or ())  # those that CuPy would wrap
    for_hopper = {kernel for kernel in ASKED if isinstance(kernel, HopperKernel)}
    texts += [kernel.code for kernel in ASKED - for_hopper]
    for source, architecture in [
        *itertools.product(programs(texts), architectures),
        *((kernel.code, HOPPER_TARGET) for kernel in for_hopper),
    ]:
        flags = (*OPTIONS, "-ftz=true", f"-arch={architecture}")
        options = [flag.encode() for flag in flags]
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"arrayops.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        complaints = re.sub(r"nvrtc: warning: Architectures prior .*\n|\0", "", log.decode())
        assert not complaints, complaints[:3000]
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
        sizes.append(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcDestroyProgram(program)
    assert min(sizes) > 0
