"""How the passes' time grows with the graph.

python benchmarks/scaling.py
"""

import time

import models
import numpy as np
import tvm
from tvm import relax

import tvm_layout_ext as tle

NHWC = {"relax.nn.conv2d": ["NHWC", "HWIO"]}


def residual_network(operators: int) -> tvm.IRModule:
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((1, 8, 6, 7)))
    with builder.function("main", [x]):
        with builder.dataflow():
            for _ in range(operators // 4):
                weight, bias = (
                    relax.const(np.ones(s, "float32")) for s in [(8, 8, 1, 1), (8, 1, 1)]
                )
                x = builder.emit(relax.op.nn.relu(relax.op.nn.conv2d(x, weight) + bias) + x)
            x = builder.emit_output(x)
        builder.emit_func_output(x)
    return builder.get()


def seconds(run: tvm.transform.Pass, mod: tvm.IRModule) -> float:
    start = time.process_time()
    run(mod)
    return time.process_time() - start


def main() -> None:
    small, large = residual_network(1_000), residual_network(10_000)
    with tle.stock():
        convert = relax.transform.ConvertLayout(NHWC)
        times = {"TVM's ConvertLayout": [seconds(convert, mod) for mod in (small, large)]}
    for run in tle.transform.PlanLayout(NHWC), tle.transform.AutoCast():
        rounds = [[seconds(run, mod) for mod in (small, large)] for _ in range(3)]
        times[run.info.name] = np.min(rounds, axis=0)
    peer = times["TVM's ConvertLayout"]
    models.print_header("pass", "10,000 over 1,000", "over TVM, at 1,000", "over TVM, at 10,000")
    for name, (few, many) in times.items():
        models.print_row(name, f"{many / few:.1f}", f"{few / peer[0]:.2f}", f"{many / peer[1]:.2f}")


if __name__ == "__main__":
    main()
