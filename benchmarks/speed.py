"""Time against the faster of ONNX Runtime and OpenVINO, and what compiling and running cost.

python benchmarks/speed.py [--costs] [--narrow | --bfloat16] [--cpu haswell | --amx]
                           [--chart docs/speed.svg] [MODEL or GROUP ...]
"""

import argparse
import functools
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import models
import tvm
from tvm import relax
from tvm.target import Target

import tvm_layout_ext as tle
from tvm_layout_ext.backends.cpu.machine import host_target, host_with_amx, runs_here
from tvm_layout_ext.pipeline import read_target

GROUPS = {
    "CNNs": ["resnet18", "resnet50", "mobilenet_v2", "convnext_tiny", "resnet18_free"],
    "transformers": ["minilm", "vit_small_patch16_224", "whisper_encoder", "distilgpt2"],
    "8 bits": ["resnet18_int8", "mobilenet_v2_int8", "minilm_int8"],
}
# Models that no change was tuned on. They are raced when their group is named.
HELD_OUT = {
    "held-out-cnns": [
        "densenet121",
        "dpn68",
        "mobilenetv4_conv_small",
        "inception_next_atto",
        "selecsls42b",
    ],
    "held-out-transformers": [
        "efficientvit_m0",
        "cait_xxs24_224",
        "pit_ti_224",
        "modernbert@128",
        "opt@32",
    ],
    "held-out-int8": [
        "levit_128s_signed_int8",
        "mixnet_s_signed_operator_int8",
        "res2net50_48w_2s_int8",
        "swin_tiny_patch4_window7_224_dynamic_int8",
        "UNet_int8",
    ],
}
IN_BFLOAT16 = {
    "bfloat16": ["resnet50", "convnext_tiny", "minilm", "vit_small_patch16_224", "whisper_encoder"]
}
PEERS = {
    "ONNX Runtime": models.session,
    "OpenVINO": models.openvino_session,
    "OpenVINO in bfloat16": functools.partial(models.openvino_session, precision="bf16"),
}
ALONE, OURS, NARROW = "TVM alone", "float32", ["float16", "bfloat16"]
UNQUANTIZED = "unquantized"
ROUNDS, SECONDS_PER_TURN = 9, 0.1
# Holds the peers to the instructions of an older CPU. ONNX Runtime has no such switch.
AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2"}


def isolated(threads: int, work: Callable[..., Any], *args: Any) -> Any:
    # Unbound, or TVM would also pin the thread from which the peers are called.
    os.environ.update(TVM_NUM_THREADS=str(threads), TVM_BIND_THREADS="0", OPENBLAS_NUM_THREADS="1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *args).result()


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def model_of(name: str, variant: str) -> str:
    return models.unquantized(name) if variant == UNQUANTIZED else name


def target_of(options: argparse.Namespace) -> Target:
    if options.cpu:
        return read_target({"kind": "llvm", "mcpu": options.cpu})
    return host_with_amx() if options.amx else host_target()


def peers_of(name: str, options: argparse.Namespace) -> list[str]:
    if name.endswith("_operator_int8"):  # OpenVINO cannot load ONNX Runtime's own operators
        return ["ONNX Runtime"]
    if options.bfloat16:
        return ["OpenVINO in bfloat16"]
    return ["OpenVINO"] if options.cpu else ["ONNX Runtime", "OpenVINO"]


def build(
    name: str, variant: str, options: argparse.Namespace, folder: Path
) -> tuple[float, float]:
    """Seconds until the model can be called, and the peak memory that this adds."""
    mod = tle.load(models.onnx_file(model_of(name, variant)))
    target = target_of(options)
    start, before = time.perf_counter(), peak_megabytes()
    if variant == ALONE:
        with tle.stock():
            executable = tvm.compile(mod, target)
    else:
        executable = tle.compile(mod, target, variant if variant in NARROW else None)
    added = peak_megabytes() - before
    executable.export_library(str(folder / f"{variant}.so"))  # LLVM generates its code here
    return time.perf_counter() - start, added


def runner(name: str, variant: str, folder: Path) -> Callable[[], Any]:
    if variant in PEERS:
        return PEERS[variant](name, int(os.environ["TVM_NUM_THREADS"]))
    machine = relax.VirtualMachine(tvm.runtime.load_module(folder / f"{variant}.so"), tvm.cpu())
    main, args = (
        machine["main"],
        [tvm.runtime.tensor(x) for x in models.inputs(model_of(name, variant))],
    )
    return lambda keep=machine: [main(*args).numpy()]


def memory(name: str, variant: str, folder: Path) -> float:
    """What loading the model and running it once add to the process."""
    import onnxruntime  # noqa: F401  (neither runtime's own code counts)

    before = peak_megabytes()
    runner(name, variant, folder)()
    return peak_megabytes() - before


def race(name: str, ours: str, others: list[str], folder: Path) -> tuple[dict[str, float], float]:
    """Each engine's median time, and our error. They take turns."""
    runners = {variant: runner(name, variant, folder) for variant in [*others, ours]}
    times: dict[str, list[float]] = {variant: [] for variant in runners}
    outputs = {}
    for _ in range(ROUNDS):
        for variant, run in runners.items():
            time.sleep(0.1)  # until the other engine's threads stop spinning
            outputs[variant], turn = run(), []
            while sum(turn) < SECONDS_PER_TURN:
                start = time.perf_counter()
                run()
                turn.append(time.perf_counter() - start)
            times[variant] += turn
    error = models.error(outputs[ours], models.as_defined(name))
    # One flipped rounding in a quantized model moves all that follows it.
    assert error < (0.1 if name.endswith("_int8") or ours in NARROW else 1e-4), (name, error)
    return {variant: statistics.median(each) for variant, each in times.items()}, error


def draw(path: str, ratios: dict[str, list[float]]) -> None:
    from matplotlib import pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7.5, 4.4), layout="constrained")
    for index, (label, colour) in enumerate(
        {"1 thread": "#1f78b4", "2 threads": "#a6cee3"}.items()
    ):
        places = [row + 0.4 * index - 0.2 for row in range(len(ratios))]
        bars = axes.barh(
            places, [r[index] for r in ratios.values()], 0.4, color=colour, label=label
        )
        axes.bar_label(bars, fmt="%.2f", label_type="center", fontsize=8, color="wk"[index])
    axes.axvline(1, color="black", linewidth=1, label="the faster peer")
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.set_xlabel("time over the faster of ONNX Runtime and OpenVINO (lower is faster)")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def measure(name: str, options: argparse.Namespace, folder: Path) -> tuple[list[float], list[str]]:
    """The ratios at 1 and 2 threads, and the other cells of the model's row."""
    is_quantized = name.endswith("_int8")
    ours, peers = "bfloat16" if options.bfloat16 else OURS, peers_of(name, options)
    others = [UNQUANTIZED] if is_quantized else NARROW * options.narrow
    with ThreadPoolExecutor(2) as pool:
        wanted = [*[ALONE] * options.costs, ours, *others]
        costs = pool.map(lambda v: isolated(1, build, name, v, options, folder), wanted)
        built = dict(zip(wanted, costs, strict=True))
    races = [isolated(threads, race, name, ours, [*peers, *others], folder) for threads in (1, 2)]
    fastest = [min(peers, key=times.__getitem__) for times, _ in races]
    ratios = [times[ours] / times[peer] for (times, _), peer in zip(races, fastest, strict=True)]
    cells = [" / ".join(dict.fromkeys(fastest)), f"{max(error for _, error in races):.0e}"]
    times = races[0][0]
    cells += [f"{times[ours] / times[UNQUANTIZED]:.2f}" if is_quantized else ""]
    cells += [
        "" if is_quantized else f"{times[v] / times[ours]:.2f}" for v in NARROW * options.narrow
    ]
    if options.costs:
        own, theirs = (
            isolated(1, memory, name, variant, folder) for variant in (ours, "ONNX Runtime")
        )
        weights = models.onnx_file(name).stat().st_size / 2**20
        cells += [
            f"{built[ours][0] / built[ALONE][0]:.1f}",
            f"{built[ours][1] / weights:.1f}",
            f"{own:.0f} / {theirs:.0f}",
        ]
    return ratios, cells


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--costs", action="store_true", help="also compile time and memory")
    types, cpus = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    types.add_argument("--narrow", action="store_true", help="also 16-bit types, over our float32")
    types.add_argument("--bfloat16", action="store_true", help="in bfloat16, against OpenVINO's")
    cpus.add_argument("--cpu", help="an AVX2 CPU to compile for; only OpenVINO can be held to it")
    cpus.add_argument("--amx", action="store_true", help="ask for the AMX microkernels")
    parser.add_argument("--chart")
    options, ratios = parser.parse_args(), {}
    if not runs_here(target_of(options)):
        parser.error("this CPU lacks the instructions of that target")
    groups = IN_BFLOAT16 if options.bfloat16 else GROUPS
    os.environ.update(AVX2_ONLY if options.cpu else {})
    costs = ["compile time", "compile memory", "MiB to run"] * options.costs
    models.print_header(
        "model",
        "1 thread",
        "2 threads",
        "faster peer",
        "error",
        "over float32",
        *NARROW * options.narrow,
        *costs,
    )
    wanted, groups = options.names or list(groups), groups | HELD_OUT
    for name in [name for each in wanted for name in groups.get(each, [each])]:
        with tempfile.TemporaryDirectory() as folder:
            ratios[name], cells = measure(name, options, Path(folder))
        models.print_row(name, *(f"{ratio:.2f}" for ratio in ratios[name]), *cells)
    for group, names in groups.items():
        if set(names) <= set(ratios):
            means = map(statistics.geometric_mean, zip(*map(ratios.get, names), strict=True))
            models.print_row(f"**{group}**, geometric mean", *(f"**{mean:.2f}**" for mean in means))
    if options.chart:
        draw(options.chart, ratios)


if __name__ == "__main__":
    main()
