"""Time every public op beside its peers, and write the tables and the chart."""

import argparse
import os
import platform
import sys
from pathlib import Path


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument(
        "--sweep",
        action="store_true",
        help="time many widths, dtypes and layouts instead, beside hand-written code alone",
    )
    parser.add_argument("--shrink", type=int, help="divide large cases by this (CPU 8, GPU 1)")
    parser.add_argument("--output", type=Path, default=Path("docs"), help="folder to write to")
    return parser.parse_args()


def give_peers_their_best(device):
    """These are read when the libraries load."""
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)


def main():
    options = parse_options()
    give_peers_their_best(options.device)
    import arrayops
    from benchmarks import cases, measure, peers, report

    on_gpu = options.device == "gpu"
    if on_gpu:
        import cupy as xp

        name = xp.cuda.runtime.getDeviceProperties(xp.cuda.Device().id)["name"].decode()
        hardware = f"{name}, CUDA {xp.cuda.runtime.runtimeGetVersion() // 1000}"
    else:
        import numpy as xp

        hardware = f"{os.cpu_count()} {platform.machine()} cores"
    shrink = options.shrink or (1 if on_gpu else 8)
    bench = measure.Bench(xp, 2**30 // shrink, burst_seconds=0.005 if options.sweep else 0.02)
    rivals = (
        [peers.hand_written(xp, bench.wait)] if options.sweep else peers.installed(xp, bench.wait)
    )
    versions = ", ".join(dict.fromkeys(peer.version for peer in rivals))
    setting = f"{hardware}; copy bandwidth {bench.bandwidth / 1e9:,.0f} GB/s; {versions}"
    command = f"python -m benchmarks {options.device}{' --sweep' * options.sweep}"
    preamble = f"{setting}.\n\nWritten by `{command}`. [Speed](speed.md) gives the method."
    title = f"Speed on the {options.device.upper()}"

    def run(case):
        if case is None:
            return None
        one = bench.measure(case, rivals)
        times = " ".join(map(report.microseconds, (one.seconds, *one.peers.values())))
        print(f"{case.op}: {case.label}: {one.share:.0%} {times}", file=sys.stderr, flush=True)
        return one

    def sweep(make_row, labels):
        return {
            (dtype, label): {
                column: run(case)
                for column, case in make_row(dtype, label, 2**29 // shrink).items()
            }
            for dtype in cases.SWEEP_DTYPES
            for label in labels
        }

    options.output.mkdir(parents=True, exist_ok=True)
    page = options.output / f"speed-{options.device}{'-sweep' * options.sweep}.md"
    if options.sweep:
        sweeps = {
            "Row widths": ("Width", sweep(cases.width_sweep, cases.SWEEP_WIDTHS)),
            "Layouts and keywords": ("Form", sweep(cases.layout_sweep, cases.SWEEP_FORMS)),
        }
        text = report.sweep_page(f"{title}, by shape, dtype and layout", preamble, sweeps)
    else:
        chosen = cases.main_cases(shrink)
        bench.measure(chosen[0], rivals)  # a new process pays to touch its memory
        measurements = [run(case) for case in chosen]
        first_calls = {op: measure.first_call_seconds(op) for op in arrayops.__all__ if on_gpu}
        chart = page.with_suffix(".svg")
        report.draw_chart(chart, setting, measurements)
        preamble += f"\n\n![Each peer's time over ours]({chart.name})"
        text = report.main_page(title, preamble, measurements, first_calls)
    page.write_text(text, encoding="utf-8")
    print(f"Wrote {page}")


if __name__ == "__main__":
    main()
