"""Measurements as Markdown and as a chart."""

import statistics


def table(header, rows, text_columns):
    alignment = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, alignment, *rows])


def microseconds(seconds):
    return f"{seconds * 1e6:,.0f}" if seconds >= 1e-4 else f"{seconds * 1e6:.1f}"


def ratio(value):
    return f"{value:.2f}" if value < 3 else f"{value:.1f}" if value < 30 else f"{value:.0f}"


def main_page(title, preamble, measurements, first_calls):
    peers = list(measurements[0].peers)
    sections = [f"# {title}", preamble]
    for heading, is_large in (("Large arrays", True), ("Small calls", False)):
        chosen = [one for one in measurements if one.case.is_large == is_large]
        header = ["Op", "Case", "arrayops", *peers, "Best peer / ours"]
        header += ["Share of copy bandwidth", "Extra memory, MB"] * is_large
        rows = [
            [
                f"`{one.case.op}`",
                one.case.label,
                *map(microseconds, (one.seconds, *one.peers.values())),
                ratio(one.speed_up),
                *[f"{one.share:.0%}", f"{one.extra_bytes / 1e6:,.1f}"] * is_large,
            ]
            for one in chosen
        ]
        means = ", ".join(
            f"{peer} {ratio(statistics.geometric_mean(m.peers[peer] / m.seconds for m in chosen))}"
            for peer in peers
        )
        sections += [f"## {heading}", "Times are in µs.", table(header, rows, 2)]
        sections.append(f"Geometric mean of a peer's time over ours: {means}.")
    if first_calls:
        rows = [[f"`{op}`", f"{seconds:.2f}"] for op, seconds in first_calls.items()]
        note = "In a new process with an empty kernel cache, once CuPy has run a kernel of its own."
        sections += ["## First call", note, table(["Op", "Seconds"], rows, 1)]
    return "\n\n".join(sections) + "\n"


def sweep_page(title, preamble, sweeps):
    """`sweeps` maps a heading to its row label's name and {(dtype, label): {column: Measured}}."""
    key = (
        "A cell gives the share of copy bandwidth, then the time of the hand-written expression "
        "over ours. Bold marks a case in which we are slower."
    )
    sections = [f"# {title}", preamble, key]
    for heading, (label_name, results) in sweeps.items():
        rows = [
            [dtype, str(label), *map(_cell, row.values())]
            for (dtype, label), row in results.items()
        ]
        header = ["Dtype", label_name, *next(iter(results.values()))]
        sections += [f"## {heading}", table(header, rows, 2), _most_memory(results)]
    return "\n\n".join(sections) + "\n"


def _most_memory(results):
    """The worst case of extra memory, with and without ids to sort."""
    everything = [one for row in results.values() for one in row.values() if one]
    sentences = []
    for sorts in (False, True):
        if group := [one for one in everything if (one.case.op == "embedding_grad") == sorts]:
            worst = max(group, key=lambda one: one.extra_bytes)
            label = f"`{worst.case.op}`, {worst.case.label}"
            sentences.append(f"{worst.extra_bytes / 1e6:,.0f} MB ({label})")
    return f"Most extra memory: {'; with ids to sort, '.join(sentences)}."


def _cell(one):
    if one is None:
        return ""
    text = f"{one.share:.0%}, {ratio(one.speed_up)}"
    return text if one.speed_up >= 1 else f"**{text}**"


def draw_chart(path, title, measurements):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.6 + 0.23 * len(measurements)), layout="constrained")
    axes = figure.subplots()
    positions = range(len(measurements))
    axes.axvline(1, color="black", label="arrayops")
    for peer, marker in zip(measurements[0].peers, "osD^", strict=False):
        ratios = [one.peers[peer] / one.seconds for one in measurements]
        axes.plot(ratios, positions, marker, label=peer, markersize=5, alpha=0.8)
    labels = [
        f"{'' if one.case.is_large else 'small '}{one.case.op}: {one.case.label}"
        for one in measurements
    ]
    axes.set_yticks(positions, labels, fontsize=8)
    axes.set_ylim(len(measurements) - 0.3, -0.7)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvspan(axes.set_xlim(axes.get_xlim())[0], 1, color="0.92", zorder=0)
    axes.grid(color="0.85", linewidth=0.5)
    axes.set_xlabel("Peer's time / ours. In the grey band, the peer is quicker.")
    figure.suptitle(title, fontsize=9)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
