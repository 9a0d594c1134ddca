"""tile, gather_elements and dynamic_strided_slice under TVM's own two passes."""

import numpy as np
import pytest
from support import (
    BLOCKED,
    DISTINCT,
    DRIVERS,
    NHWC,
    SHAPES,
    Graph,
    assert_close,
    assert_rewrites,
    calls,
    copies,
    operand_types,
    symbol,
)
from tvm import relax
from tvm.relax import op
from tvm.relax.transform import ConvertLayout, ToMixedPrecision
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T


def test_tile_stays_blocked():
    @I.ir_module
    class Before:
        @R.function
        def main(x: R.Tensor((2, 8, 3, 5), "float32"), w: R.Tensor((8, 8, 1, 1), "float32")):
            with R.dataflow():
                y = R.nn.conv2d(x, w)
                z = R.tile(y, [3, 1, 12])
                R.output(z)
            return z

    def index_map(function):
        return T.index_map(function, index_dtype="int32")

    data = index_map(lambda n, c, h, w: (n, c // 4, h, w, c % 4))
    kernel = index_map(lambda o, i, h, w: (o // 4, i, h, w, o % 4))
    back = index_map(lambda n, c, h, w, inner: (n, c * 4 + inner, h, w))

    @I.ir_module
    class After:
        @R.function
        def main(x: R.Tensor((2, 8, 3, 5), "float32"), w: R.Tensor((8, 8, 1, 1), "float32")):
            with R.dataflow():
                x1 = R.layout_transform(x, data)
                w1 = R.layout_transform(w, kernel)
                y = R.nn.conv2d(x1, w1, data_layout="NCHW4c", kernel_layout="OIHW4o")
                z1 = R.tile(y, [1, 3, 1, 12, 1])
                z = R.layout_transform(z1, back)
                R.output(z)
            return z

    assert_rewrites(ConvertLayout(BLOCKED), Before, After)


def test_gather_elements_remaps_its_axis():
    @I.ir_module
    class Before:
        @R.function
        def main(
            x: R.Tensor((2, 8, 3, 5), "float32"),
            w: R.Tensor((8, 8, 1, 1), "float32"),
            i: R.Tensor((2, 8, 3, 2), "int64"),
        ):
            with R.dataflow():
                y = R.nn.conv2d(x, w)
                z = R.gather_elements(y, i, axis=-1)
                R.output(z)
            return z

    @I.ir_module
    class After:
        @R.function
        def main(
            x: R.Tensor((2, 8, 3, 5), "float32"),
            w: R.Tensor((8, 8, 1, 1), "float32"),
            i: R.Tensor((2, 8, 3, 2), "int64"),
        ):
            with R.dataflow():
                x1 = R.permute_dims(x, [0, 2, 3, 1])
                w1 = R.permute_dims(w, [0, 2, 3, 1])
                y = R.nn.conv2d(x1, w1, data_layout="NHWC", kernel_layout="OHWI")
                i1 = R.permute_dims(i, [0, 2, 3, 1])
                z1 = R.gather_elements(y, i1, axis=2)
                z = R.permute_dims(z1, [0, 3, 1, 2])
                R.output(z)
            return z

    assert_rewrites(ConvertLayout(NHWC), Before, After)


def test_dynamic_slice_permutes_its_bounds():
    @I.ir_module
    class Before:
        @R.function
        def main(
            x: R.Tensor((2, 8, 3, 5), "float32"),
            w: R.Tensor((8, 8, 1, 1), "float32"),
            begin: R.Tensor((4,), "int64"),
        ):
            with R.dataflow():
                y = R.nn.conv2d(x, w)
                z = R.dynamic_strided_slice(
                    y, begin, R.const([2, 7, 3, 5], "int64"), R.const([1, 2, 1, 3], "int64")
                )
                R.output(z)
            return z

    @I.ir_module
    class After:
        @R.function
        def main(
            x: R.Tensor((2, 8, 3, 5), "float32"),
            w: R.Tensor((8, 8, 1, 1), "float32"),
            begin: R.Tensor((4,), "int64"),
        ):
            with R.dataflow():
                x1 = R.permute_dims(x, [0, 2, 3, 1])
                w1 = R.permute_dims(w, [0, 2, 3, 1])
                y = R.nn.conv2d(x1, w1, data_layout="NHWC", kernel_layout="OHWI")
                begin1 = R.take(begin, R.const([0, 2, 3, 1], "int64"), axis=0, mode="clip")
                z1 = R.dynamic_strided_slice(
                    y, begin1, R.const([2, 3, 5, 7], "int64"), R.const([1, 1, 3, 2], "int64")
                )
                z = R.permute_dims(z1, [0, 3, 1, 2])
                R.output(z)
            return z

    assert_rewrites(ConvertLayout(NHWC), Before, After)


def test_all_three_follow_in_mixed_precision():
    picks = relax.const([[1, 0, 7, 2]] * 2, "int64")
    begin, end, step = (relax.const(bound, "int64") for bound in ([0, 1], [2, 4], [1, 1]))

    @I.ir_module
    class Before:
        @R.function
        def main(x: R.Tensor((2, 4), "float32"), w: R.Tensor((4, 4), "float32")):
            with R.dataflow():
                y = R.matmul(x, w)
                tiled = R.tile(y, [2])
                picked = R.gather_elements(tiled, picks, axis=1)
                z = R.dynamic_strided_slice(picked, begin, end, step)
                R.output(z)
            return z

    @I.ir_module
    class After:
        @R.function
        def main(x: R.Tensor((2, 4), "float32"), w: R.Tensor((4, 4), "float32")):
            with R.dataflow():
                x1 = R.astype(x, "float16")
                w1 = R.astype(w, "float16")
                y = R.matmul(x1, w1, out_dtype="float32")
                y1 = R.astype(y, "float16")
                tiled = R.tile(y1, [2])
                picked = R.gather_elements(tiled, picks, axis=1)
                z1 = R.dynamic_strided_slice(picked, begin, end, step)
                z = R.astype(z1, "float32")
                R.output(z)
            return z

    assert_rewrites(ToMixedPrecision(), Before, After, 2e-3)


def tile(g, x, n, c, h, w):
    return op.tile(x, [2, 10]), lambda a: np.tile(a, [2, 10])


def gather(g, x, n, c, h, w):
    picks = g.rng.integers(-h, h, (n, c, 4, w))
    return op.gather_elements(x, relax.const(picks, "int64"), -2), (
        lambda a: np.take_along_axis(a, picks, 2)
    )


def crop(g, x, n, c, h, w):
    bounds = [g.given(np.array(b)) for b in ([0, 0, 1, -1], [n, c, 9, 0], [1, 1, 1, -2])]
    return op.dynamic_strided_slice(x, *bounds), lambda a: a[:, :, 1:9, -1:0:-2]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize(
    ("operator", "layouts"),
    [(tile, NHWC), (gather, NHWC), (crop, NHWC), (tile, BLOCKED), (gather, BLOCKED)],
)
def test_two_copies_between_convolutions(operator, layouts, driver, shape):
    eye, reference = relax.const(np.eye(8, dtype="float32").reshape(8, 8, 1, 1)), []

    def body(g):
        result, in_numpy = operator(g, g.emit(op.nn.conv2d(g.input(*shape), eye)), *shape)
        reference.append(in_numpy(g.inputs[0]))
        return op.nn.conv2d(result, eye)

    graph = Graph(body)
    after = driver(layouts)(graph.mod)
    assert len(copies(after)) == 2
    assert_close(graph.run(after), reference)


@pytest.mark.parametrize("layouts", [NHWC, BLOCKED])
@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("batch", [0, 2])
def test_symbolic_and_empty(layouts, driver, batch):
    def body(g):
        declared = [symbol("n"), 8, symbol("h"), 5] if batch else None
        x = g.conv(g.given(g.random(batch, 8, 3, 5), declared))
        picks = relax.const(np.zeros((batch, 8, 2, 5), "int64"))
        return [op.tile(x, [2, 1, 3, 1, 2]), op.gather_elements(x, op.astype(picks, "int64"), 2)]

    Graph(body).check(driver(layouts))


@pytest.mark.parametrize(
    ("data_shape", "axis_after"), [((2, 8, 2, 5), 1), ((2, 8, 40, 5), 2)], ids=["small", "large"]
)
def test_gather_when_only_the_indices_are_converted(data_shape, axis_after):
    def body(g):
        picks = op.astype(op.less(g.conv(DISTINCT), relax.const(0.0)), "int64")
        return op.gather_elements(g.input(*data_shape), picks, 2)

    after = Graph(body).check(ConvertLayout(NHWC))
    assert calls(after, "gather_elements")[0].attrs.axis == axis_after


def test_integer_operands_are_never_cast():
    graph = Graph(lambda g: op.gather_elements(g.conv(DISTINCT), g.indices(5, *DISTINCT), 3))
    after = graph.check(ToMixedPrecision(), 2e-3)
    assert operand_types(after, "gather_elements") == ["float16"]
    assert set(operand_types(after, "astype")) <= {"float16", "float32"}
