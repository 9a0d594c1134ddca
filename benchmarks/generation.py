"""A language model's prompt and steps, against ONNX Runtime, the memory's speed and llama.cpp.

python benchmarks/generation.py [--model NAME] [--threads N] [float32 int8 int4]

The 4-bit file needs `pip install onnxruntime-genai`. For llama.cpp's row, which takes a model of
the Llama family, `pip install gguf` and put llama-bench and llama-quantize on the PATH.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import models
import numpy as np
import onnxruntime
import torch
import transformers

import tvm_layout_ext as tle

LENGTHS, STEPS, ROUNDS = (16, 500), 12, 3


def network(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()


def cache_shape(config: Any, length: int, batch: int = 1) -> tuple[int, ...]:
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return batch, getattr(config, "num_key_value_heads", heads), length, size


class Step(torch.nn.Module):
    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: Any, mask: Any, positions: Any, past: list[Any]) -> list[Any]:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = self.inner(
            tokens, attention_mask=mask, position_ids=positions, past_key_values=cache
        ).logits
        return [logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]


def export(name: str, path: Path) -> None:
    """With the names that Optimum gives the inputs and outputs."""
    config = (net := network(name)).config
    caches = [f"{n}.{x}" for n in range(config.num_hidden_layers) for x in ("key", "value")]
    free = {"input_ids": "new", "attention_mask": "total", "position_ids": "new"}
    axes = {x: {0: "batch", 1: axis} for x, axis in free.items()}
    axes |= {f"past_key_values.{x}": {0: "batch", 2: "past"} for x in caches}
    tokens, past = torch.full((2, 4), 9), [torch.zeros(cache_shape(config, 6, 2)) for _ in caches]
    torch.onnx.export(
        Step(net).requires_grad_(False),
        (tokens, torch.full((2, 10), 1), tokens, past),
        path,
        input_names=list(axes),
        output_names=["logits", *(f"present.{x}" for x in caches)],
        dynamic_axes=axes,
        dynamo=False,
    )


def onnx_file(name: str, kind: str) -> Path:
    if (path := models.CACHE / Path(name).name / kind / "model.onnx").exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "float32":
        export(name, path)
    elif kind == "int8":
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(onnx_file(name, "float32"), path)
    else:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", name]
        folders = ["-o", path.parent, "-c", models.CACHE / "builder"]
        settings = ["-p", kind, "-e", "cpu", "--extra_options", "hf_token=false"]
        subprocess.run([*builder, *folders, *settings], check=True, capture_output=True)
    return path


def decode(session: Any, config: Any, text: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
    """The seconds and the last logits of the prompt, and then of each step."""
    inputs, outputs = ([x.name for x in y] for y in (session.get_inputs(), session.get_outputs()))
    known = dict.fromkeys(inputs, np.zeros(cache_shape(config, 0), "float32"))
    seen = 0
    for total in range(len(text) - STEPS, len(text) + 1):
        known["input_ids"], known["position_ids"] = text[None, seen:total], np.r_[seen:total][None]
        known["attention_mask"], seen = np.ones((1, total), "int64"), total
        feed, start = {name: known[name] for name in inputs}, time.perf_counter()
        results = session.run(None, feed)
        yield time.perf_counter() - start, results[0][0, -1].copy()
        for name, result in zip(outputs, results, strict=True):
            known[name.replace("present", "past_key_values")] = result


def bandwidth(threads: int) -> float:
    """The bytes that so many threads read in a second, from an array far larger than any cache."""
    parts, best = np.array_split(np.ones(2**27, "int64"), threads), 0.0
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            best = max(best, 2**30 / (time.perf_counter() - start))
    return best


def step_bytes(name: str, kind: str, length: int) -> float:
    """The matrices as we store them, and the cache, which is read and then written anew."""
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        net = transformers.AutoModelForCausalLM.from_config(config)
    layers = torch.nn.Linear | transformers.Conv1D
    weights = sum(x.weight.numel() for x in net.modules() if isinstance(x, layers))
    exact = (config.dtype or torch.float32).itemsize
    cache = 2 * config.num_hidden_layers * np.prod(cache_shape(config, length)) * 4
    return weights * {"float32": exact, "int8": 1, "int4": 0.5 + exact / 32}[kind] + 2 * cache


def gguf_file(name: str) -> Path:
    """For timing only: it has no tokenizer, and its rotary pairs are in PyTorch's order."""
    import gguf

    if (path := models.CACHE / Path(name).name / "q4_0.gguf").exists():
        return path
    net, writer = network(name), gguf.GGUFWriter(wide := path.with_name("f32.gguf"), "llama")
    config = net.config
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for own, weight in net.state_dict().items():
        writer.add_tensor(names.get_name(own, (".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    subprocess.run(
        ["llama-quantize", "--pure", wide, path, "Q4_0"], check=True, capture_output=True
    )
    wide.unlink()
    return path


def llama_cpp(name: str, length: int, threads: int) -> list[float]:
    """The seconds of the prompt and of a step."""

    def seconds(*test: object) -> float:
        line = ["llama-bench", "-m", gguf_file(name), "-t", threads, "-o", "json", *test]
        done = subprocess.run(list(map(str, line)), check=True, capture_output=True)
        return statistics.median(json.loads(done.stdout)[0]["samples_ns"]) / 1e9

    return [seconds("-p", length, "-n", 0), seconds("-p", 0, "-n", STEPS, "-d", length) / STEPS]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="*", default=["float32", "int8", "int4"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=1)
    options, settings = parser.parse_args(), onnxruntime.SessionOptions()
    name, settings.intra_op_num_threads, settings.log_severity_level = (
        options.model,
        options.threads,
        3,
    )
    config = transformers.AutoConfig.from_pretrained(name)
    text = np.array(transformers.AutoTokenizer.from_pretrained(name).encode(topics["types"][:4000]))
    exact = onnxruntime.InferenceSession(onnx_file(name, "float32"), settings)
    columns = "prompt", "step", "step, share of the bandwidth", "error", "ONNX Runtime's error"
    models.print_header("file", "tokens", *columns, "prompt and step over llama.cpp's")
    for kind in options.kinds:
        engines = [
            make(onnx_file(name, kind), settings)
            for make in (tle.Session, onnxruntime.InferenceSession)
        ]
        for length in LENGTHS:
            own = text[: length + STEPS]
            want = np.array([logits for _, logits in decode(exact, config, own)])
            times, errors = np.empty((ROUNDS, 2, STEPS + 1)), [0.0, 0.0]
            for turn, engine in np.ndindex(ROUNDS, 2):
                time.sleep(0.1)  # until the other engine's threads stop spinning
                times[turn, engine], logits = zip(
                    *decode(engines[engine], config, own), strict=True
                )
                errors[engine] = np.linalg.norm(logits - want) / np.linalg.norm(want)
            ours, theirs = np.transpose(
                [np.median(times[..., 0], 0), np.median(times[..., 1:], (0, 2))]
            )
            share = step_bytes(name, kind, length) / ours[1] / bandwidth(options.threads)
            cells = [
                *(f"{x:.2f}" for x in ours / theirs),
                f"{share:.0%}",
                *(f"{x:.2g}" for x in errors),
            ]
            if kind == "int4" and shutil.which("llama-bench"):
                cells.append(
                    "{:.2f}, {:.2f}".format(*ours / llama_cpp(name, length, options.threads))
                )
            models.print_row(kind, length, *cells)


if __name__ == "__main__":
    main()
