"""What free extents cost: time over that with fixed shapes, and memory after many sizes.

python benchmarks/free.py [MODEL ...]
"""

import functools
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import models
import numpy as np
import onnxruntime
from speed import isolated, peak_megabytes

import tvm_layout_ext as tle

NAMES = ["shufflenet_v2_x0_5_free", "mobilenet_v3_small_free", "minilm_free"]
ROUNDS, RUNS_PER_TURN, SIZES = 200, 10, 60


def usual_input(name: str) -> np.ndarray:
    """An image, or one token."""
    (x,) = models.inputs(name)
    return x[:, :1] if x.ndim == 2 else x


def race(name: str, library: Path) -> list[float]:
    """The median CPU time with free extents, and its median ratio to that with fixed ones.

    They take turns, and each ratio is of one round, since the machine's speed drifts.
    """
    free, x = tle.Session(models.onnx_file(name)), usual_input(name)
    feed = {(given := free.get_inputs()[0].name): x}
    fixed = tle.Session(models.onnx_file(name), shapes={given: x.shape})
    assert models.error(free.run(None, feed), fixed.run(None, feed)) < 1e-4
    free.save(library)
    times: dict[tle.Session, list[float]] = {free: [], fixed: []}
    for _ in range(ROUNDS):
        for session, own in times.items():
            run = functools.partial(session.run, None, feed)
            turn = timeit.repeat(run, timer=time.process_time, repeat=RUNS_PER_TURN, number=1)
            own.append(statistics.median(turn))
    return [statistics.median(x) for x in (times[free], np.divide(times[free], times[fixed]))]


def memory(name: str, opening: Callable[[Path], tle.Session], path: Path) -> list[float]:
    """What a session adds to the process: after its largest input, and after all smaller ones."""
    (x,), before, peaks = models.inputs(name), peak_megabytes(), []
    session = opening(path)
    for cut in range(0, 2 * SIZES, 2):
        smaller = x[:, cut:] if x.ndim == 2 else x[..., cut:, cut:]
        session.run(None, {session.get_inputs()[0].name: smaller})
        peaks.append(peak_megabytes() - before)
    return [peaks[0], peaks[-1]]


def main() -> None:
    sizes = f"MiB after 1 and {SIZES} sizes"
    models.print_header("model", "ms", "over fixed shapes", sizes, "ONNX Runtime's")
    for name in sys.argv[1:] or NAMES:
        with tempfile.TemporaryDirectory() as folder:
            library, source = Path(folder, "free.so"), models.onnx_file(name)
            seconds, ratio = isolated(1, race, name, library)
            engines = (tle.Session, library), (onnxruntime.InferenceSession, source)
            peaks = (isolated(1, memory, name, *engine) for engine in engines)
            cells = [" / ".join(f"{peak:.0f}" for peak in each) for each in peaks]
        models.print_row(name, f"{seconds * 1e3:.2f}", f"{ratio:.2f}", *cells)


if __name__ == "__main__":
    main()
