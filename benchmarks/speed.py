"""Time, compile time and memory of each part of the pipeline, against ONNX Runtime.

python benchmarks/speed.py [--quick] [--chart docs/speed.svg] [MODEL ...]
"""

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import models
import tvm
from tvm import relax

import tvm_layout_ext as tle
from tvm_layout_ext.pipeline import read_target

ALONE, OPTIMIZED, OURS, PEER = "TVM alone", "optimize", "compile", "ONNX Runtime"
NARROW = ["float16", "bfloat16"]
ROUNDS, RUNS = 5, 5


def isolated(threads: int, work: Callable[..., Any], *args: Any) -> Any:
    # Unbound, or TVM would also pin the thread from which ONNX Runtime is called.
    os.environ.update(TVM_NUM_THREADS=str(threads), TVM_BIND_THREADS="0", OPENBLAS_NUM_THREADS="1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *args).result()


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def build(name: str, variant: str, folder: Path) -> tuple[float, float]:
    """Seconds until the model can be called, and the peak memory by then."""
    mod, target, start = models.load(name, "onnx"), read_target(None), time.perf_counter()
    if variant == ALONE:
        with tle.stock():
            executable = tvm.compile(mod, target)
    elif variant == OPTIMIZED:
        executable = tvm.compile(tle.optimize(mod), target)
    else:
        executable = tle.compile(mod, dtype=variant if variant in NARROW else None)
    relax.VirtualMachine(executable, tvm.cpu())  # LLVM generates its code here
    cost = time.perf_counter() - start, peak_megabytes()
    executable.export_library(str(folder / f"{variant}.so"))
    return cost


def runner(name: str, variant: str, folder: Path) -> Callable[[], Any]:
    if variant == PEER:
        return models.session(name, int(os.environ["TVM_NUM_THREADS"]))
    machine = relax.VirtualMachine(tvm.runtime.load_module(folder / f"{variant}.so"), tvm.cpu())
    main, args = machine["main"], [tvm.runtime.tensor(x) for x in models.inputs(name)]
    return lambda keep=machine: [main(*args).numpy()]


def memory(name: str, variant: str, folder: Path) -> float:
    """What loading the model and running it once add to the process."""
    import onnxruntime  # noqa: F401  (neither runtime's own code counts)

    before = peak_megabytes()
    runner(name, variant, folder)()
    return peak_megabytes() - before


def race(name: str, variants: list[str], folder: Path) -> dict[str, tuple[float, float]]:
    """Each variant's median time over ONNX Runtime's, and its error."""
    runners = {variant: runner(name, variant, folder) for variant in [PEER, *variants]}
    times: dict[str, list[float]] = {variant: [] for variant in runners}
    outputs = {}
    for turn in range(ROUNDS):
        for variant, run in runners.items():
            is_slow = variant in (ALONE, OPTIMIZED)
            if is_slow and turn:
                continue
            time.sleep(0.2)  # until the other runtime's threads stop spinning
            for warm in [True] if is_slow else [False] * 2 + [True] * RUNS:
                start = time.perf_counter()
                outputs[variant] = run()
                times[variant] += [time.perf_counter() - start] * warm
    errors = {variant: models.error(outputs[variant], outputs[PEER]) for variant in variants}
    assert all(errors[v] < 1e-3 for v in variants if v not in NARROW), (name, errors)
    peer = statistics.median(times[PEER])
    return {v: (statistics.median(times[v]) / peer, errors[v]) for v in variants}


def draw(path: str, ratios: dict[str, dict[str, float]]) -> None:
    from matplotlib import pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    for index, (column, colour) in enumerate(
        {"1 thread": "#1f78b4", "2 threads": "#a6cee3"}.items()
    ):
        places = [row + 0.4 * index - 0.2 for row in range(len(ratios))]
        bars = axes.barh(
            places, [r[column] for r in ratios.values()], 0.4, color=colour, label=column
        )
        axes.bar_label(bars, fmt="%.2f", label_type="center", fontsize=8, color="wk"[index])
    axes.axvline(1, color="black", linewidth=1, label="ONNX Runtime")
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.set_xlabel("time over ONNX Runtime's (lower is faster)")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(models.MODELS)[:8])
    parser.add_argument("--quick", action="store_true", help="only compile, in float32")
    parser.add_argument("--chart")
    options = parser.parse_args()
    variants = [OURS] if options.quick else [ALONE, OPTIMIZED, OURS, *NARROW]
    ratios, costs = {}, {}
    models.print_header("model", *variants, "compile, 2 threads", "error")
    for name in options.names:
        models.onnx_file(name)
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            built = {variant: isolated(1, build, name, variant, folder) for variant in variants}
            one, two = (
                isolated(1, race, name, variants, folder),
                isolated(2, race, name, [OURS], folder),
            )
            if not options.quick:
                held = [
                    isolated(1, memory, name, v, folder) for v in (ALONE, OPTIMIZED, OURS, PEER)
                ]
                costs[name] = [
                    *(f"{built[v][0] / built[ALONE][0]:.1f}" for v in (OPTIMIZED, OURS)),
                    " / ".join(f"{built[v][1]:.0f}" for v in (ALONE, OPTIMIZED, OURS)),
                    " / ".join(f"{size:.0f}" for size in held),
                ]
        ratios[name] = {v: one[v][0] for v in variants} | {"2 threads": two[OURS][0]}
        error = max(one[OURS][1], two[OURS][1])
        models.print_row(name, *(f"{r:.3g}" for r in ratios[name].values()), f"{error:.0e}")
    columns = zip(*(row.values() for row in ratios.values()), strict=True)
    models.print_row(
        "geometric mean", *(f"{statistics.geometric_mean(c):.3g}" for c in columns), ""
    )
    if costs:
        models.print_header("model", OPTIMIZED, OURS, "MiB to compile", "MiB to run")
        for name, cells in costs.items():
            models.print_row(name, *cells)
    if options.chart:
        draw(options.chart, {name: row | {"1 thread": row[OURS]} for name, row in ratios.items()})


if __name__ == "__main__":
    main()
