"""Our ops on PyTorch's and JAX's own arrays, each beside that library's quickest form."""

import statistics
from dataclasses import replace
from functools import partial

import arrayops as ao
from benchmarks import cases, report
from benchmarks.describe import TRAINING_STEP

_OURS = "arrayops on "
_SMALL_OPS = ("abs_grad", "cos_sim", "embedding")


def chosen_cases(shrink):
    """A large case of each task, and a few others, as compiling them all would take too long."""
    large, others = {}, []
    for case in cases.main_cases(shrink):
        if not case.is_large:
            others += [case] * (case.op in _SMALL_OPS)
        elif case.op != TRAINING_STEP:
            large.setdefault((case.task, "Zipf" in case.label), case)
    return [*large.values(), *others]


def with_ours(natives):
    """Each library's peer, after one that runs our ops on its arrays in the same way."""
    return [peer for native in natives for peer in (_ours_on(native), native)]


def _ours_on(native):
    forms = {}
    for task in native.forms.keys() - {TRAINING_STEP}:
        name, _, variant = task.partition(", ")
        op = getattr(ao, name)
        forms[task] = [partial(op, sparse=True) if variant == "sparse" else op]
    return replace(native, name=_OURS + native.name, forms=forms)


def page(title, preamble, measurements):
    key = (
        "Times are in µs, each the best of three. A ratio is the library's time over ours on its "
        "arrays, so below 1 we are slower. `jax.jit` can't return a sparse result. "
        "[Array libraries](namespaces.md#speed) gives the causes."
    )
    sections = [f"# {title}", preamble, key]
    for heading, is_large in (("Large arrays", True), ("Small calls", False)):
        if chosen := [one for one in measurements if one.case.is_large == is_large]:
            sections += [f"## {heading}", *_ratios(chosen)]
    return "\n\n".join(sections) + "\n"


def _ratios(chosen):
    header, means = ["Op", "Case"], []
    rows = [[f"`{one.case.op}`", one.case.label] for one in chosen]
    for name in (name for name in chosen[0].peers if not name.startswith(_OURS)):
        header += [_OURS + name, name, "Ratio"]
        times = [(one.peers[_OURS + name], one.peers[name]) for one in chosen]
        ratios = [native / ours if ours and native else None for ours, native in times]
        for row, pair, ratio in zip(rows, times, ratios, strict=True):
            row += [*map(report.microseconds, pair), report.ratio(ratio)]
        if any(ratios):
            means.append(f"{name} {report.ratio(statistics.geometric_mean(filter(None, ratios)))}")
    return [report.table(header, rows, 2), f"Geometric mean of the ratios: {', '.join(means)}."]
