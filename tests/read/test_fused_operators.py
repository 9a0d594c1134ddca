"""ONNX Runtime's fused operators and ONNX's attention, against ONNX Runtime."""

import numpy as np
import pytest
from compiling import UNOPTIMIZED
from onnx_models import graph, run_in_onnxruntime
from support import assert_close, calls

import tvm_layout_ext as tle
from tvm_layout_ext.backends.cpu.rewrites.quantized import sum_in_integers
from tvm_layout_ext.runtime.runner import Runner
from tvm_layout_ext.simplify import simplify

RNG = np.random.default_rng(0)
GROUPED = "ms.GroupQueryAttention <num_heads = 4, kv_num_heads = 2"
ATTENTION = "ms.Attention <num_heads = 2"


def noise(*shape):
    return RNG.uniform(-1, 1, shape).astype("float32")


def integers(dtype, *shape):
    return RNG.integers(np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2, shape, dtype)


def fused(inputs, outputs, nodes, **arrays):
    nodes = nodes.replace("ms.", "com.microsoft.")
    used = {name: x for name, x in (WEIGHTS | arrays).items() if name in nodes}
    return graph(inputs, outputs, nodes, 24, **used)


def compiled(model):
    mod = tle.load(model)
    return Runner(mod, tle.compile(mod, UNOPTIMIZED))


def attentions(model):
    names = "nn.attention", "nn.attention_bias", "layout_ext.masked_attention"
    return len(calls(simplify(tle.load(model)), *names))


WEIGHTS = {
    "cosines": noise(20, 8),
    "sines": noise(20, 8),
    "weight": noise(16, 48),
    "offset": noise(48),
    "gain": noise(16),
}
AS_THE_GENAI_BUILDER = fused(
    "float[b,s,128] x, int64[b,t] mask, float[b,2,p,d] pk, float[b,2,p,d] pv",
    "y nk nv",
    f"""sums = ReduceSum <keepdims = 0> (mask, ones) lasts = Sub (sums, ones)
    last = Cast <to = 6> (lasts) shape = Shape (mask) length = Gather (shape, one)
    total = Cast <to = 6> (length)
    y, nk, nv = {GROUPED}, do_rotary = 1> (x, , , pk, pv, last, total, cosines, sines)""",
    ones=[1],
    one=1,
)


def step(new, held, lengths):
    """The slots that a row has not filled hold NaN."""
    lengths = np.array(lengths)[:, None]
    is_filled = (np.arange(held) < lengths - new)[:, None, :, None]
    past = [np.where(is_filled, noise(len(lengths), 2, held, 16), np.nan) for _ in "kv"]
    return [noise(len(lengths), new, 128), np.int64(np.arange(lengths.max()) < lengths), *past]


def test_one_compilation_serves_prompts_steps_and_shared_buffers():
    run = compiled(AS_THE_GENAI_BUILDER)
    for sizes in (5, 0, [5, 2]), (5, 9, [3, 5]), (1, 6, [7, 3]), (1, 9, [2, 7]), (3, 4, [7]):
        inputs = step(*sizes)
        assert_close(run(inputs), run_in_onnxruntime(AS_THE_GENAI_BUILDER, inputs), 1e-5)
    with pytest.raises(ValueError, match="seqlens_k does not fit the past"):
        run(step(1, 3, [7]))


def test_a_growing_cache_has_a_symbolic_length_and_fused_attention():
    assert "match_cast" not in tle.load(AS_THE_GENAI_BUILDER).script()
    assert attentions(AS_THE_GENAI_BUILDER) == 1


QUANTIZED = fused(
    "float[2,3,16] x",
    "a b c",
    """q, s, z = DynamicQuantizeLinear (x)
    a = ms.QAttention <num_heads = 2> (q, bytes, offset, s, scales, , z, zeros)
    b = ms.DynamicQuantizeMatMul (x, bytes, scales, zeros, offset)
    c = ms.MatMulIntegerToFloat (q, bytes, s, scales, z)""",
    bytes=integers("uint8", 16, 48),
    zeros=integers("uint8", 48),
    scales=noise(48) / 99,
)
# name: (the graph, its inputs)
FORMS = {
    "grouped attention": (
        fused(
            "float[1,2,128] x, float[1,2,4,16] p, int8[1,2,4,16] steps, float[1,4,2,6] bias,"
            "uint8[1,2,4,8] pairs",
            "a b nb c nc",
            f"""a, ka, va = {GROUPED}, local_window_size = 3, sliding_window_cache = 1,
                softcap = 1.5, do_rotary = 1, rotary_interleaved = 1>
                (x, , , p, p, last, total, cosines, sines, ids, bias, sinks)
            b, nb, vb = {GROUPED}, k_quant_type = "PER_TENSOR", v_quant_type = "PER_TENSOR",
                kv_cache_bit_width = 8>
                (x, , , steps, steps, last, total, , , , , , unit, unit)
            c, nc, vc = {GROUPED}, k_quant_type = "PER_TENSOR", v_quant_type = "PER_TENSOR",
                kv_cache_bit_width = 4>
                (x, , , pairs, pairs, last, total, , , , , , unit, unit)""",
            last=np.int32([5]),
            total=np.int32(6),
            ids=[[9, 3]],
            sinks=noise(4),
            unit=np.float32([0.1]),
        ),
        [
            noise(1, 2, 128),
            noise(1, 2, 4, 16),
            integers("int8", 1, 2, 4, 16),
            noise(1, 4, 2, 6),
            RNG.integers(0, 256, (1, 2, 4, 8), "uint8"),
        ],
    ),
    "masks and pasts": (
        fused(
            "float[2,3,16] x, int32[4] bounds, int32[2,3,5] mask, float[2,2,2,2,8] past",
            "a present b c",
            f"""a, present = {ATTENTION}, unidirectional = 1> (x, weight, offset, bounds, past)
            k = Gather (present, zero)
            b = ms.MultiHeadAttention <num_heads = 2, mask_filter_value = -2.0>
                (x, k, k, offset, mask)
            seen = Cast <to = 9> (mask) two = Unsqueeze (seen, axes)
            q = Slice (k, axes, four, third) c = Attention <is_causal = 1> (q, k, k, two)""",
            zero=0,
            axes=[1],
            third=[2],
            four=[4],
        ),
        [
            noise(2, 3, 16),
            np.int32([5, 4, 0, 1]),
            np.int32(noise(2, 3, 5) > 0),
            noise(2, 2, 2, 2, 8),
        ],
    ),
    "rotations, norms and activations": (
        fused(
            "float[2,3,16] x, float[2,2,3,32] heads, float[3,16] skip",
            "a b c total d e",
            """a = ms.RotaryEmbedding (x, start, cosines, sines)
            b = RotaryEmbedding <interleaved = 1, rotary_embedding_dim = 16>
                (heads, cosines, sines, ids)
            c, , , total = ms.SkipSimplifiedLayerNormalization (x, skip, gain, gain)
            d = ms.QuickGelu (x)
            e = ms.FusedGemm <activation = "LeakyRelu", activation_alpha = 0.3> (skip, weight)""",
            start=[4],
            ids=[[5, 1, 0], [2, 2, 19]],
        ),
        [noise(2, 3, 16), noise(2, 2, 3, 32), noise(3, 16)],
    ),
    "quantized": (QUANTIZED, [noise(2, 3, 16)]),
}


@pytest.mark.parametrize("name", FORMS)
def test_values(name):
    model, inputs = FORMS[name]
    assert_close(compiled(model)(inputs), run_in_onnxruntime(model, inputs), 1e-5)


def test_a_sum_that_overflows_float16_is_still_normalized():
    nodes = "y = ms.SkipSimplifiedLayerNormalization (x, x, ones)"
    run = compiled(fused("float16[1,1,2] x", "y", nodes, ones=np.float16([1, 1])))
    assert run([np.float16([[[6e4, -6e4]]])])[0].tolist() == [[[1, -1]]]


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_attention_with_free_sizes_is_fused(dtype):
    model = fused(
        f"{dtype}[b,s,16] x, {dtype}[16,48] w, int32[b,t] mask, {dtype}[2,b,2,p,8] past",
        "a present b c",
        f"""a, present = {ATTENTION}, unidirectional = 1> (x, w, , mask, past)
        b = ms.MultiHeadAttention <num_heads = 2> (x, a, a)
        c = Attention <q_num_heads = 2, kv_num_heads = 2, is_causal = 1> (x, a, a)""",
    )
    assert attentions(model) == 3


def test_quantized_products_are_summed_in_integers():
    mod = sum_in_integers(simplify(tle.load(QUANTIZED)), UNOPTIMIZED)
    operands = {str(x.ty.dtype) for call in calls(mod, "matmul") for x in call.args}
    assert operands and operands <= {"uint8", "int8", "int16"}


@pytest.mark.parametrize(
    ("node", "attribute"),
    [
        (f"{ATTENTION}, do_rotary = 1> (x, weight)", "do_rotary"),
        ("ms.RotaryEmbedding <scale = 2.0> (x, ids, cosines, sines)", "scale"),
        ("ms.RotaryEmbedding <is_packed_batching = 1> (x, ids, cosines, sines)", "is_packed"),
        (f"{GROUPED}, sliding_window_cache = 1> (x, , , , , ids, ids)", "sliding_window_cache"),
        (f"{GROUPED}, unheard_of = 1> (x, , , , , ids, ids)", "unheard_of"),
        ('ms.FusedConv <activation = "Gelu"> (x, filters)', "activation"),
    ],
)
def test_an_attribute_that_is_not_followed_is_refused(node, attribute):
    model = fused("float[1,2,16] x", "y", f"y = {node}", ids=[1], filters=noise(2, 2, 1))
    with pytest.raises(ValueError, match=f"its attribute {attribute}.* is not supported"):
        tle.load(model)
