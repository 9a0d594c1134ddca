"""`load` on exported PyTorch programs, against PyTorch. `pytest -m torch` runs these."""

import itertools

import numpy as np
import pytest
from support import assert_close, calls

import tvm_layout_ext as tle
from tvm_layout_ext import cli
from tvm_layout_ext.report.quantized import left_in_float
from tvm_layout_ext.runtime.runner import Runner

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn
SIGNED = -127, 127, torch.int8
ALIGNMENTS = [(2, True), (-1, True), (-1, False)]


class Net(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def exported(net, x, free=()):
    shapes = (dict.fromkeys(free, torch.export.Dim.AUTO),) if free else None
    return torch.export.export(net.eval(), (x,), dynamic_shapes=shapes)


def saved(path, program):
    torch.export.save(program, path / "net.pt2")
    return path / "net.pt2"


def compiled(mod):
    run = Runner(mod, tle.compile(mod))
    return lambda *inputs: run([np.asarray(x) for x in inputs])


def check(path, net, *inputs, free=(), tolerance=1e-4):
    run = compiled(tle.load(saved(path, exported(net, inputs[0], free))))
    for x in inputs:
        with torch.no_grad():
            want = [y.numpy() for y in torch.utils._pytree.tree_leaves(net(x))]
        assert_close(run(x), want, tolerance)


def written(x):
    y = x.clone()
    y[:, 1:3] = 2 * x[:, :2]
    y[:, :, 0] = 5
    y[..., ::2] += 1
    y[:, torch.tensor([0, 3])] = -x[:, :1]
    return y


def whole(x):
    return (x * 9).long()


FUNCTIONS = {
    "promotion": lambda x: (
        (x > 0).cumsum(1),
        whole(x) / 2,
        whole(x) * 0.5,
        whole(x) > 0.5,
        whole(x).sqrt().nan_to_num(),
        (x > 0).sum(),
        (x > 0) * x,
        (x > 0) + (x < -1),
        torch.div(whole(x), 4, rounding_mode="floor"),
        torch.div(x * 9, 2, rounding_mode="trunc"),
        whole(x) % -4,
        x % 0.75,
        2**x,
        whole(x) ** 2,
    ),
    "arguments that TVM ignores": lambda x: (
        torch.add(x, x * x, alpha=3),
        F.hardtanh(x, -0.2, 0.3),
        F.celu(x, 0.4),
        F.selu(x),
        x.var(1, correction=2),
        x.std((2, 3)),
        torch.rsub(x, 1, alpha=2),
        x.clamp(max=0.1),
        x.norm(p=1, dim=1),
        x.any(1),
        x.amin((1, 2)),
        *x.max(2),
        F.softplus(x, 2),
        x.logsumexp(1),
    ),
    "indexing": lambda x: (
        written(x),
        x[:, [-1, 0]],
        x[:, [1, 2], :, [0, -1]],
        x[x > 0],
        x[:, -1],
        x.flip(1, 3),
        x.roll(2, 3),
        *x.topk(2, 1),
        *x.sort(3, descending=True),
        torch.diff(x, prepend=x[..., :1] - 1),
        x.repeat(1, 2, 1, x.shape[0]),
        x.gather(1, (x > 0).long()),
        x.tril(1),
        x.chunk(2, 1),
        x.masked_fill(x > 0, 3),
    ),
    "windows": lambda x: (
        F.avg_pool2d(x, 2, divisor_override=3),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.max_pool2d(x, 3, 2, ceil_mode=True),
        F.adaptive_avg_pool2d(x, (3, 2)),
        F.pad(x, (2, -1, 0, 1), value=2),
        F.pad(x, (1, 2, 2, 1), "reflect"),
        F.group_norm(x, 2),
        F.instance_norm(x),
        F.pixel_shuffle(x, 2),
    ),
    "resampling": lambda x: (
        F.interpolate(x, scale_factor=1.5),
        F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        F.interpolate(x, (5, 9), mode="bicubic", align_corners=True),
        F.interpolate(x, (3, 5), mode="nearest-exact"),
        F.interpolate(x, scale_factor=1.15, mode="bilinear"),
        F.interpolate(x, scale_factor=(1.15, 2.1)),
        F.grid_sample(
            x, F.affine_grid(x[:, 0, :2, :3], (x.shape[0], 4, 3, 5), False), align_corners=False
        ),
    ),
    "windows of an axis, and positions": lambda x: (
        x.unfold(2, 3, 2),
        x.diagonal(1, 2, 1),
        x.diagonal(-2, 3, 2),
        *x.median(2),
        x.median(),
        torch.bucketize(x, torch.tensor([-1, 0, 1])),
        torch.bucketize(x.round(), torch.tensor([-1.0, 0, 1]), right=True, out_int32=True),
        *F.max_pool2d(x, 3, 2, 1, return_indices=True),
        x.repeat_interleave(whole(x[0, :, 0, 0]).abs() % 3, 1),
        F.adaptive_avg_pool2d(x, (None, 3)),
        F.batch_norm(x, None, None, x[0, :, 0, 0], None, True),
        x.log_softmax(1),
        torch.hamming_window(8, False, 0.6, 0.3) * torch.hann_window(8),
    ),
    "floats from sizes and from data": lambda x: (
        x / x.shape[2] ** 0.5,
        x * (x.shape[0] / 3),
        x + x.sum().item() * 0.5,
    ),
    "complex numbers": lambda x: (
        torch.view_as_real(
            torch.view_as_complex(x.unflatten(3, (4, 2)))[:, 1:]
            * torch.polar(x[:, :1, :, :4], x[:, :1, :, 4:]).conj()
            + 2j
        ),
        (torch.complex(x, x * x) * 3).imag,
    ),
    "attention": lambda x: (
        F.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True),
        F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True),
        F.scaled_dot_product_attention(x, x, x, x[..., :1] * x[..., :1].mT > 0.1, scale=0.3),
        torch.einsum("nchw,ndhw->ncd", x, x),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_at_free_sizes(name, tmp_path):
    torch.manual_seed(0)
    inputs = torch.randn(2, 4, 6, 8), torch.randn(4, 4, 9, 8)
    check(tmp_path, Net(FUNCTIONS[name]), *inputs, free=[0, 2])


def test_resampling_rounds_as_aten_does(tmp_path):
    smooth = {"antialias": True, "align_corners": True}
    net = Net(
        lambda x: (
            F.interpolate(x, (5, 256)),
            F.interpolate(x, (7, 300), mode="nearest-exact"),
            F.interpolate(x, scale_factor=(1.19, 1), mode="bicubic"),
            F.interpolate(x, scale_factor=(1.19, 0.3), mode="bicubic", antialias=True),
            F.interpolate(x, (3, 40), mode="bilinear", **smooth),
            F.interpolate(x, (9, 224), mode="bicubic", **smooth),
        )
    )
    check(tmp_path, net, torch.randn(1, 2, 5, 224))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_infinity_and_ties(dtype, tmp_path):
    nan, inf = float("nan"), float("inf")
    rows = [[1, inf, nan, 3, -inf, 0.5], [2.5, 1, 2, 0, -0.25, -1], [nan, 0, nan, 5, 0.15, 2]]
    net = Net(
        lambda x: (
            *x[:2].topk(3),
            *x.sort(stable=True),
            *x.sort(stable=True, descending=True),
            *x.median(1),
            *x.max(1),
            x.argmin(1),
            x.relu(),
            F.leaky_relu(x, 2),
            x.logical_not(),
            x.logical_xor(x[0].long()[-1]),
            x // 0.1,
            torch.div(x, x[1], rounding_mode="floor"),
            x.round(decimals=1),
            (x * 10).round(decimals=-1),
            x.clamp(min=inf),
            torch.bucketize(x, x[1].sort()[0]),
            x[1, 0].softmax(0),
        )
    )
    check(tmp_path, net, torch.tensor(rows, dtype=getattr(torch, dtype)), tolerance=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-6), ("float64", 1e-14)])
def test_log1p_and_expm1_keep_their_digits(dtype, tolerance):
    x = np.outer([-1, 1], np.geomspace(1e-12, 0.9, 200)).astype(dtype)
    run = compiled(tle.load(exported(Net(lambda x: (x.log1p(), x.expm1())), torch.tensor(x))))
    np.testing.assert_allclose(run(x), [np.log1p(x), np.expm1(x)], rtol=tolerance)


def test_torchvisions_operators(tmp_path):
    ops = pytest.importorskip("torchvision.ops")
    torch.manual_seed(0)
    image = torch.randn(2, 3, 8, 9)

    def forward(x):
        rois = torch.cat([(x[:, 4:] > 5).float(), x[:, :4]], 1)
        return (
            ops.nms(x[:, :4], x[:, 4], 0.3),
            *(ops.roi_align(image, rois, (2, 3), 0.5, n, aligns) for n, aligns in ALIGNMENTS),
        )

    def boxes(count):
        corners, sides = torch.rand(count, 2) * 10, torch.rand(count, 2) * 9
        sides[:1] = 0
        return torch.cat([corners, corners + sides, torch.rand(count, 1) * 10], 1)

    check(tmp_path, Net(forward), boxes(12), boxes(30), boxes(1), free=[0])


def test_pt2e_quantization_reaches_the_8_bit_kernels(tmp_path):
    import torch.ao.quantization.fx._decomposed

    ops, rng = torch.ops.quantized_decomposed, torch.Generator().manual_seed(0)
    weights = [
        torch.randint(-127, 128, shape, generator=rng).char() for shape in ((8, 4, 3, 3), (5, 8))
    ]

    def rounded(x, *grid):
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid)

    def weight(values):
        count = len(values)
        grid = 2.0 ** -(7 + torch.arange(count) % 2), torch.zeros(count).long()
        return ops.dequantize_per_channel(values, *map(torch.Tensor.clone, grid), 0, *SIGNED)

    def forward(x):
        y = F.conv2d(rounded(x, 2**-5, -3, *SIGNED), weight(weights[0]))
        y = rounded(y, 2**-4, 60, 0, 127, torch.uint8).permute(0, 2, 3, 1)
        grid = *ops.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8), -128, 127, torch.int8
        dynamic = ops.dequantize_per_tensor.tensor(ops.quantize_per_tensor.tensor(x, *grid), *grid)
        return F.linear(y, weight(weights[1])), dynamic

    check(tmp_path, Net(forward), torch.randn(1, 4, 6, 7, generator=rng) * 2)
    mod = tle.optimize(tle.load(tmp_path / "net.pt2"))
    assert not list(left_in_float(mod)) and len(calls(mod, "dequantize")) == 5


def test_sizes_that_the_export_does_not_hold_for(tmp_path):
    net = Net(lambda x: x * 2 if x.shape[1] > 4 and x.shape[1] % 2 == 0 else x)
    shapes = ({0: torch.export.Dim("n", max=6), 1: torch.export.Dim.AUTO},)
    path = saved(tmp_path, torch.export.export(net, (torch.ones(3, 8),), dynamic_shapes=shapes))
    run = compiled(tle.optimize(tle.load(path)))
    for rows in 0, 1, 6:
        assert_close(run(torch.ones(rows, 6)), [np.full((rows, 6), 2, "float32")])
    for shape, words in (
        ((7, 6), "axis 0 of 'x' is at most 6"),
        ((2, 4), "least 5"),
        ((2, 7), "% 2"),
    ):
        with pytest.raises(ValueError, match=words):
            run(torch.ones(shape))
        with pytest.raises(ValueError, match=words):
            tle.load(path, {"x": shape})


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("keywords", ["named", "gathered"])
def test_guards_on_nested_and_named_arguments(strict, keywords, tmp_path):
    class Named(nn.Module):
        def forward(self, first, *rest, last, more):
            parts = [first["a"][1], rest[0], last, more]
            sizes = [part.shape[0] for part in parts]
            is_rising = all(a < b for a, b in itertools.pairwise(sizes))
            return torch.cat(parts) * (2 if is_rising else 3)

    class Gathered(Named):
        def forward(self, first, *rest, last, **others):
            return super().forward(first, *rest, last=last, more=others["more"])

    def arguments(a, b, c, d):
        return ({"a": [7, a]}, b), {"last": c, "more": d}

    if keywords == "gathered":
        pytest.importorskip("torch", "2.14")  # the first that exports it with dynamic shapes
    net = Gathered() if keywords == "gathered" else Named()

    free = torch.export.ShapesCollection()
    for x in (given := [torch.ones(n) for n in (2, 3, 4, 5)]):
        free[x] = {0: torch.export.Dim.AUTO}
    program = torch.export.export(net, *arguments(*given), dynamic_shapes=free, strict=strict)
    run = compiled(tle.load(saved(tmp_path, program)))
    assert run(*map(torch.ones, (3, 5, 6, 8)))[0].tolist() == [2] * 22
    for sizes in (6, 5, 7, 8), (3, 7, 6, 8), (3, 5, 9, 8):
        with pytest.raises(ValueError, match="holds only where"):
            run(*map(torch.ones, sizes))


def test_assertions_are_checked():
    def forward(x):
        torch._check((count := x.max().item()) != 1)
        return F.one_hot(x, 3) + count

    run = compiled(tle.optimize(tle.load(exported(Net(forward), torch.tensor([0, 2])))))
    assert run([2, 0])[0].tolist() == [[2, 2, 3], [3, 2, 2]]
    for x, words in ([0, 3], "smaller than num_classes"), ([2, -1], "negative"), ([0, 1], "check"):
        with pytest.raises(ValueError, match=words):
            run(x)


@pytest.mark.parametrize("first", [(1, 0), (2, 1)])
def test_dimensions_derived_from_one_another(first, tmp_path):
    class Sums(nn.Module):
        def forward(self, a, b):
            return a.sum() + b, None, a.shape[0]

    def inputs(n):
        return torch.ones(first[0] * n + first[1]), torch.ones(3 * n)

    n = torch.export.Dim("n", max=32)
    shapes = {0: first[0] * n + first[1] if first[1] else n}, {0: 3 * n}
    path = saved(tmp_path, torch.export.export(Sums(), inputs(2), dynamic_shapes=shapes))
    session, (a, b) = tle.Session(path), inputs(5)
    total, size = session.run(None, {"a": a.numpy(), "b": b.numpy()})
    assert total.tolist() == [len(a) + 1] * 15 and size == len(a)
    assert len(session.get_outputs()) == 2
    with pytest.raises(ValueError):
        session.run(None, {"a": a.numpy(), "b": b.numpy()[3:]})


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 2))

    def forward(self, x):
        return self.total.add_(x) * 1


@pytest.mark.parametrize(
    ("net", "words"),
    [
        (Total(), "writes to its own 'total'"),
        (Net(lambda x: x.relu_() + 1), "writes to its input 'x'.*clone"),
        (nn.Dropout(), r"eval\(\)"),
        (nn.Dropout1d(), r"eval\(\)"),
        (nn.BatchNorm1d(2), r"eval\(\)"),
    ],
)
def test_writes_and_training_are_refused(net, words):
    with pytest.raises(ValueError, match=words):
        tle.load(torch.export.export(net, (torch.ones(2, 2),)))


def test_a_file_that_is_no_program(tmp_path):
    torch.save(nn.ReLU().state_dict(), tmp_path / "net.pt2")
    with pytest.raises(ValueError, match=r"no whole exported program.*torch\.export\.save"):
        tle.load(tmp_path / "net.pt2")


def test_recurrent_layers(tmp_path):
    torch.manual_seed(0)
    layers = (
        nn.LSTM(3, 5, 2, bidirectional=True, batch_first=True),
        nn.GRU(3, 4),
        nn.RNN(3, 2, bias=False),
    )
    check(
        tmp_path, Net(lambda x, *each: [layer(x) for layer in each], *layers), torch.randn(2, 6, 3)
    )


def test_a_model_stored_in_float16(tmp_path):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.LayerNorm(16), nn.Linear(16, 4)
    net = Net(lambda x, conv, norm, head: head(norm(conv(x).relu().mean((2, 3)))), *layers).half()
    check(tmp_path, net, torch.rand(1, 3, 80, 80).half(), tolerance=2e-2)


def test_a_boolean_mask_costs_no_cast(tmp_path):
    net = Net(lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :6] > 0.5))
    x = torch.randn(1, 2, 6, 8)
    x[:, :, 0] = 0  # this query sees no key
    check(tmp_path, net, x)
    report = tle.explain(tle.load(tmp_path / "net.pt2"), dtype="float16")
    assert {cast.type for cast in report.casts} == {"float32[1, 2, 6, 8]"}


def test_a_branch(tmp_path):
    net = Net(lambda x: torch.cond(x.sum() > 0, lambda y: y.cos(), lambda y: y * 2, (x,)))
    check(tmp_path, net, torch.ones(3, 2), -torch.ones(5, 2), free=[0])


def test_loops(tmp_path):
    from torch._higher_order_ops import scan, while_loop

    def recur(x, layer):
        start = torch.tensor(0), x[0].clone()
        count, h = while_loop(
            lambda _, h: h.sum() < 99, lambda i, h: (i + 1, h.abs() * 2 + 1), start
        )
        return count, *scan(lambda h, row: (torch.tanh(layer(h) + row), h * 2), h, x, reverse=True)

    net = Net(recur, nn.Linear(2, 2)).requires_grad_(False)
    check(tmp_path, net, torch.rand(3, 2), torch.rand(5, 2) + 99, free=[0])


def test_a_stock_language_model_with_tied_weights(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    net, free = transformers.LlamaForCausalLM(config).eval(), {1: torch.export.Dim.AUTO}
    options = {"input_ids": torch.randint(50, (1, 7)), "use_cache": False}
    program = torch.export.export(
        net, (), options, dynamic_shapes={"input_ids": free, "use_cache": None}
    )
    torch.export.save(program, tmp_path / "net.pt2")
    mod, ids = tle.load(tmp_path / "net.pt2"), torch.randint(50, (1, 40))
    assert_close(Runner(mod, tle.compile(mod))([ids.numpy()]), [net(ids).logits.detach().numpy()])


def test_unsupported_operators_are_listed(tmp_path):
    net = Net(lambda x: (torch.linalg.det(x), torch.lgamma(x)))
    torch.export.save(torch.export.export(net, (torch.ones(2, 2),)), tmp_path / "net.pt2")
    with pytest.raises(ValueError, match=r"_linalg_det.*lgamma.default \(node 'lgamma'\)"):
        tle.load(tmp_path / "net.pt2")


def test_verify_uses_pytorch_and_keeps_to_the_bounds(tmp_path, capsys):
    free = ({0: torch.export.Dim("n", max=8)},)
    program = torch.export.export(
        Net(lambda x, layer: layer(x), nn.Linear(8, 8)), (torch.ones(4, 8),), dynamic_shapes=free
    )
    torch.export.save(program, tmp_path / "net.pt2")
    assert (
        cli.main(["compile", str(tmp_path / "net.pt2"), "-o", str(tmp_path / "net.so"), "--verify"])
        == 0
    )
    assert "PyTorch" in capsys.readouterr().out
    assert np.array_equal(
        tle.load(tmp_path / "net.pt2", {"x": (6, 8)})["main"].params[0].ty.shape.values[0].value, 6
    )
