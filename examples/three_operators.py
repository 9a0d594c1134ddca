"""Converts an ONNX network with Tile, GatherElements and Slice, with and without the plugin."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import tvm
from tvm import relax

import tvm_layout_ext as tle

NETWORK = """
    <ir_version: 9, opset_import: ["": 18]>
    net (float[1,3,16,16] x, int64[2] begin, int64[2] end) => (float[1,8,h,w] y)
    <int64[4] repeats = {1, 1, 2, 1}, int64[2] axes = {2, 3}> {
        a = Conv (x, w0)
        tiled = Tile (a, repeats)
        b = Conv (tiled, w1)
        picked = GatherElements <axis = 2> (b, rows)
        c = Conv (picked, w2)
        cropped = Slice (c, begin, end, axes)
        y = Conv (cropped, w3)
    }"""
NHWC = {"relax.nn.conv2d": ["NHWC", "HWIO"]}


def network() -> onnx.ModelProto:
    rng = np.random.default_rng(0)
    arrays = {f"w{i}": rng.standard_normal((8, 8 if i else 3, 3, 3), "float32") for i in range(4)}
    arrays["rows"] = rng.integers(0, 26, (1, 8, 16, 12))
    model = onnx.parser.parse_model(NETWORK)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    return model


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(network(), path := Path(folder, "model.onnx"))
        mod = tle.load(path)
    image = np.random.default_rng(1).standard_normal((1, 3, 16, 16))
    inputs = [image, np.array([1, 2]), np.array([12, 9])]

    print(tle.explain(mod, NHWC, "float16"))

    with tle.stock():
        by_tvm: tvm.IRModule = relax.transform.ConvertLayout(NHWC)(mod)
    for name, converted in [
        ("TVM alone, NHWC", by_tvm),
        ("the plugin, NHWC", tle.optimize(mod, NHWC)),
        ("the plugin, NHWC and float16", tle.optimize(mod, NHWC, "float16")),
    ]:
        result = tle.verify(mod, converted, inputs)
        print(f"\n{name}, against the original:\n  {result}")
        if not result.ok:
            raise SystemExit("The outputs differ.")
    print("\nThe outputs agree.")


if __name__ == "__main__":
    main()
