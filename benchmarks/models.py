"""The benchmark models, with seeded weights, as ONNX files and as Relax modules."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import tvm
from tvm.relax.frontend.onnx import from_onnx

CACHE = Path(os.environ.get("BENCH_CACHE", Path(__file__).parent.parent / "build" / "models"))
IMAGE = (1, 3, 224, 224)

# name: (where it comes from, input shape)
MODELS = {
    "resnet18": ("torchvision", IMAGE),
    "resnet50": ("torchvision", IMAGE),
    "mobilenet_v2": ("torchvision", IMAGE),
    "mobilenet_v3_small": ("torchvision", IMAGE),
    "efficientnet_b0": ("torchvision", IMAGE),
    "darknet17": ("timm", IMAGE),
    "shufflenet_v2_x0_5": ("torchvision", IMAGE),
    "convnext_tiny": ("torchvision", IMAGE),
    "r3d_18": ("torchvision", (1, 3, 4, 32, 32)),
    "style_transfer": ("nets", (1, 3, 64, 64)),
    "UNet": ("nets", (1, 3, 64, 64)),
    "espcn": ("nets", (1, 3, 64, 64)),
    "pose_resnet": ("nets", (1, 3, 256, 192)),
    "generator": ("nets", (1, 100, 1, 1)),
    "squeezenet1_1": ("torchvision", IMAGE),
    "CoordConv": ("nets", (1, 3, 64, 64)),
    "CenterNetHead": ("nets", (1, 3, 64, 64)),
    "crop": ("onnx", (1, 3, 64, 64)),
    "resnet18_free": ("torchvision", IMAGE),  # with a free batch, height and width
    "shufflenet_v2_x0_5_free": ("torchvision", IMAGE),
    "mobilenet_v3_small_free": ("torchvision", IMAGE),
    "googlenet": ("torchvision", IMAGE),
    "minilm": ("transformers", (1, 128)),
    "minilm_free": ("transformers", (1, 128)),
    "vit_small_patch16_224": ("timm", IMAGE),
    "whisper_encoder": ("transformers", (1, 80, 3000)),
    "distilgpt2": ("transformers", (1, 128)),
    "distilgpt2_token": ("transformers", (1, 1)),
}


# How ONNX Runtime quantizes a model whose name ends so. The first that fits counts.
FORMS = {
    "_dynamic_int8": None,
    "_signed_operator_int8": ("QOperator", "QInt8"),
    "_operator_int8": ("QOperator", "QUInt8"),
    "_signed_int8": ("QDQ", "QInt8"),
    "_int8": ("QDQ", "QUInt8"),
}


def unquantized(name: str) -> str:
    return name.removesuffix(next(filter(name.endswith, FORMS), ""))


def _origin(name: str) -> tuple[str, tuple[int, ...]]:
    """`gpt2@16` is a model type of transformers on 16 tokens. Any other name is one of timm's."""
    if "@" in name:
        return "configuration", (1, int(name.partition("@")[2].partition("_")[0]))
    return MODELS.get(unquantized(name), ("timm", IMAGE))


def inputs(name: str) -> list[np.ndarray]:
    if len(shape := _origin(name)[1]) == 2:
        tokens = np.random.default_rng(0).integers(1, 9999, shape)
        return [tokens, tokens * 0 + 1, tokens * 0] if name == "minilm_int8" else [tokens]
    image = np.random.default_rng(0).standard_normal(_origin(name)[1], dtype="float32")
    return [image, np.array([4, 8]), np.array([36, 56])] if name == "crop" else [image]


def importers(name: str) -> list[str]:
    """TVM's PyTorch importer cannot slice by the values of a tensor."""
    return ["onnx"] if _origin(name)[0] == "onnx" else ["torch", "onnx"]


@functools.cache
def network(name: str) -> tuple[Any, tuple[Any, ...]]:
    import nets
    import timm
    import torch
    import torchvision

    source, shape = _origin(name)
    if source == "transformers":
        return nets.Pretrained(name.removesuffix("_free").removesuffix("_token")).eval(), tuple(
            map(torch.from_numpy, inputs(name))
        )
    make: dict[str, Callable[[str], Any]] = {
        "torchvision": torchvision.models.get_model,
        "timm": timm.create_model,
        "nets": lambda name: getattr(nets, name)(),
    }
    torch.manual_seed(0)
    if source == "configuration":
        return nets.Seeded(name.partition("@")[0]).eval(), (torch.from_numpy(inputs(name)[0]),)
    net = make[source](name.removesuffix("_free"))
    # Fresh statistics make the activations of deep models vanish, which would hide errors.
    for module in net.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.5, 1.0)
            torch.nn.init.uniform_(module.bias, 0.1, 0.5)
    with torch.no_grad():
        net.train()(torch.randn(4, *shape[1:]))
    return net.eval(), tuple(map(torch.from_numpy, inputs(name)))


def _crop() -> onnx.ModelProto:
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        crop (float[1,3,64,64] x, int64[2] begin, int64[2] end) => (float[1,16,h,w] y)
        <int64[2] axes = {2, 3}> {
            features = Conv <pads = [1, 1, 1, 1]> (x, w0)
            window = Slice (features, begin, end, axes)
            y = Conv <pads = [1, 1, 1, 1]> (window, w1)
        }""")
    rng = np.random.default_rng(0)
    for name, channels in ("w0", 3), ("w1", 16):
        weight = rng.standard_normal((16, channels, 3, 3), dtype="float32") / channels
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def quantize(source: Path, result: Path, images: list[np.ndarray], form: str = "_int8") -> None:
    """With a scale for each channel of a weight. Dynamically, only the matmuls."""
    from onnxruntime import quantization

    if (static := FORMS[form]) is None:
        quantization.quantize_dynamic(source, result, ["MatMul"], per_channel=True)
        return
    feeds = ({onnx.load(source).graph.input[0].name: image} for image in images)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    spelling, data = quantization.QuantFormat[static[0]], quantization.QuantType[static[1]]
    quantization.quantize_static(
        source, result, reader, spelling, per_channel=True, activation_type=data
    )


def onnx_file(name: str) -> Path:
    if name == "minilm_int8":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    path = CACHE / f"{name}.onnx"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        if name == "crop":
            onnx.save(_crop(), path)
        elif name.endswith("_int8"):
            base = unquantized(name)
            quantize(onnx_file(base), path, inputs(name), name.removeprefix(base))
        else:
            import torch

            net, example = network(name)
            axes = [a for a in range(example[0].ndim) if a != 1 or example[0].ndim == 2]
            free = (dict.fromkeys(axes, torch.export.Dim.AUTO),) if name.endswith("_free") else None
            # An example of batch 1 would fix the batch.
            example = (torch.cat([example[0]] * 2),) if free else example
            torch.onnx.export(
                net, example, path, dynamic_shapes=free, external_data=False, verbose=False
            )
    return path


def load(name: str, importer: str) -> tvm.IRModule:
    """The module exactly as TVM's importer gives it."""
    if importer == "onnx":
        return from_onnx(onnx.load(onnx_file(name)))
    path = CACHE / f"{name}-{tvm.__version__}.json"
    if not path.exists():
        import torch
        from tvm.relax.frontend.torch import from_exported_program

        CACHE.mkdir(parents=True, exist_ok=True)
        mod = from_exported_program(torch.export.export(*network(name)))
        path.write_text(tvm.ir.save_json(mod))
    return tvm.ir.load_json(path.read_text())


def session(name: str, threads: int = 1, optimized: Path | None = None) -> Callable[[], list]:
    """Runs the ONNX file in ONNX Runtime, with all its optimizations."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.optimized_model_filepath = str(optimized or "")
    runtime = onnxruntime.InferenceSession(onnx_file(name), options)
    feed = dict(zip([given.name for given in runtime.get_inputs()], inputs(name), strict=True))
    return lambda: runtime.run(None, feed)


def as_defined(name: str) -> list[np.ndarray]:
    """Without ONNX Runtime's rewrites, whose 8-bit kernels saturate on a CPU that lacks VNNI."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    runtime = onnxruntime.InferenceSession(onnx_file(name), options)
    names = [given.name for given in runtime.get_inputs()]
    return runtime.run(None, dict(zip(names, inputs(name), strict=True)))


def openvino_session(name: str, threads: int = 1, precision: str = "f32") -> Callable[[], list]:
    """In float32 unless told, which is not its default on every CPU."""
    import openvino

    options = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(onnx_file(name), "CPU", options).create_infer_request()
    feed = inputs(name)
    return lambda: list(request.infer(feed, share_inputs=True).values())


def error(got: list[np.ndarray], want: list[np.ndarray]) -> float:
    """The largest difference, over the largest expected value."""
    return max(float(np.abs(a - b).max() / np.abs(b).max()) for a, b in zip(got, want, strict=True))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
