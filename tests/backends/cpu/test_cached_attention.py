"""Attention over a cache: grouped heads, a few queries, hidden keys, and writing in place."""

import functools

import numpy as np
import onnxruntime
import pytest
from onnx_models import graph as onnx_graph
from support import Graph, assert_close, calls, symbol
from tvm.relax import op

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.ir.extents import equals
from tvm_layout_ext.ir.tensor import tensor
from tvm_layout_ext.job import read_target
from tvm_layout_ext.runtime.runner import Runner

RNG = np.random.default_rng(0)
LOWEST = np.finfo("float32").min


def noise(*shape):
    return RNG.uniform(-1, 1, shape).astype("float32")


@functools.cache
def step():
    """As Optimum exports it: 6 heads of queries share 2 of keys, which are tiled."""

    def body(g):
        b, new, old = map(symbol, "bnp")
        q, bias = g.given(noise(), [b, 6, new, 16]), g.given(noise(), [b, 1, new, old + new])
        caches = [
            g.emit(op.concat([g.given(noise(), [b, 2, n, size]) for n in (old, new)], 2))
            for size in (16, 48)
        ]
        k, v = (
            op.reshape(
                op.broadcast_to(op.expand_dims(x, 2), [b, 2, 3, old + new, size]),
                [b, 6, old + new, size],
            )
            for x, size in zip(caches, (16, 48), strict=True)
        )
        weights = op.nn.softmax(op.matmul(q, op.permute_dims(k, [0, 1, 3, 2])) + bias)
        return [op.matmul(weights, v), *caches]

    mod = Graph(body).mod
    return mod, Runner(mod, tle.compile(mod))


def check(q, bias, k, v):
    old = k.shape[2] - q.shape[2]
    got = step()[1]([q, bias, *(x for each in (k, v) for x in np.split(each, [old], 2))])
    with np.errstate(all="ignore"):
        scores = q @ k.repeat(3, 1).swapaxes(2, 3) + bias
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        want = weights / weights.sum(-1, keepdims=True) @ v.repeat(3, 1)
    assert_close(got, [want, k, v], 1e-5)


def operands(new, old, hidden=-np.inf):
    bias = np.where(np.tri(new, old + new, old), noise(2, 1, new, old + new), np.float32(hidden))
    return noise(2, 6, new, 16), bias, noise(2, 2, old + new, 16), noise(2, 2, old + new, 48)


@pytest.mark.parametrize(("new", "old"), [(1, 0), (1, 70), (2, 14), (16, 16), (9, 3), (150, 21)])
def test_any_count_of_queries(new, old):
    check(*operands(new, old))


def test_the_cache_is_neither_tiled_nor_permuted():
    job = pipeline.Job.of("channels_last", None, read_target(None))
    lowered = pipeline.run(step()[0], job, "operands")
    assert not calls(lowered, "broadcast_to", "repeat")
    assert all(
        any(equals(n, 6) for n in tensor(call).shape) for call in calls(lowered, "permute_dims")
    )


@pytest.mark.parametrize("new", [2, 150])
@pytest.mark.parametrize("case", ["NaN value", "huge key", "NaN bias", "query that sees nothing"])
def test_hidden_keys_count_where_they_show_through(new, case):
    q, bias, k, v = operands(new, 5, LOWEST)
    if case == "NaN value":
        v[0, 1, -1, 3] = np.nan
    elif case == "huge key":
        q[1, 0, 0], k[1, 0, -1] = 1e20, 1e20
    else:
        bias[0, 0, 0, -1 if case == "NaN bias" else slice(None)] = (
            np.nan if case == "NaN bias" else LOWEST
        )
    check(q, bias, k, v)


@functools.cache
def sessions():
    nodes = """y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
        (x, , , past_keys, past_values, last, total)"""
    inputs = "float[b,n,128] x, float[b,2,p,16] past_keys, float[b,2,p,16] past_values"
    model = onnx_graph(f"{inputs}, int32[b] last, int32 total", "y keys values", nodes)
    return [make(model.SerializeToString()) for make in (tle.Session, onnxruntime.InferenceSession)]


def cache(values, offset=0):
    memory = np.empty(values.size + 32, "float32")
    array = memory[-memory.ctypes.data % 64 // 4 + offset :][: values.size].reshape(values.shape)
    array[...] = values
    return array


def bound_step(session, caches, feed):
    binding = session.io_binding()
    for name, value in feed.items():
        binding.bind_cpu_input(name, value)
    binding.bind_output("y")
    for name, array in zip(["keys", "values"], caches, strict=True):
        place = "cpu", 0, np.float32, array.shape, array.ctypes.data
        binding.bind_input(f"past_{name}", *place)
        binding.bind_output(name, *place)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def feed_for(lengths):
    last = np.int32(lengths) - 1
    return {"x": noise(2, 1, 128), "last": last, "total": np.array(max(lengths), "int32")}


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
def test_one_buffer_as_past_and_present(offset):
    before = noise(2, 2, 2, 9, 16)
    before[:, 0, :, 3:], before[:, :, :, 7] = np.nan, 5
    ours, theirs = ([cache(x, offset) for x in before] for _ in range(2))
    for lengths in (3, 5), (4, 6):
        feed = feed_for(lengths)
        got, want = map(bound_step, sessions(), (ours, theirs), [feed] * 2)
        assert_close(got[:1], want[:1])
        for own, result, right in zip(ours, got[1:], theirs, strict=True):
            np.testing.assert_array_equal(own, result)
            for row, length in enumerate(lengths):
                np.testing.assert_array_equal(own[row, :, :length], right[row, :, :length])
    # Only the run in place leaves the unused slots alone.
    assert (ours[0][:, :, 7] == 5).all() == (offset == 0)


def test_a_past_that_is_not_bound_as_the_present_never_changes():
    before = noise(2, 2, 2, 900, 16)
    pasts, feed = [cache(x) for x in before], feed_for((3, 5))
    feed |= {"past_keys": pasts[0], "past_values": pasts[1]}
    got, want = (session.run(None, feed) for session in sessions())
    assert_close(got[:1], want[:1])
    np.testing.assert_array_equal(pasts, before)


def test_a_full_buffer_is_refused_and_stays_as_it_was():
    before = noise(2, 2, 2, 9, 16)
    caches = [cache(x) for x in before]
    with pytest.raises(ValueError, match=r"'keys' is float32\[2, 2, 10, 16\], but is bound to"):
        bound_step(sessions()[0], caches, feed_for((10, 10)))
    np.testing.assert_array_equal(caches, before)


def test_a_refused_step_leaves_a_bound_cache_as_it_was():
    before = noise(2, 2, 2, 9, 16)
    caches = [cache(x) for x in before]
    with pytest.raises(ValueError, match="seqlens_k does not fit"):
        bound_step(sessions()[0], caches, feed_for([2, 7]) | {"x": noise(2, 8, 128)})
    np.testing.assert_array_equal(caches, before)
