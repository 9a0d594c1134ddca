"""Generates text with a language model in ONNX, taking the likeliest token at each step.

pip install onnxruntime-genai torch transformers
python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -o smollm \\
    -p int4 -e cpu --extra_options hf_token=false
python examples/generate.py smollm "The capital of France is"

A folder from Optimum's exporter, with the task text-generation-with-past, serves too.
"""

import argparse
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer, TextStreamer

import tvm_layout_ext as tle

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path, help="with model.onnx and its tokenizer")
parser.add_argument("prompt")
parser.add_argument("--tokens", type=int, default=60)
parser.add_argument("--head-size", type=int, default=64, help="if the model leaves it open")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.folder)
session = tle.Session(options.folder / "model.onnx")
inputs = {each.name: each for each in session.get_inputs()}
outputs = [each.name for each in session.get_outputs()]
past = {}
for name, each in inputs.items():
    if name.startswith("past_key_values"):
        _, heads, _, size = each.shape
        size = size if isinstance(size, int) else options.head_size
        past[name] = np.zeros((1, heads, 0, size), each.dtype)

new, seen, printer = np.array([tokenizer.encode(options.prompt)]), 0, TextStreamer(tokenizer)
for _ in range(options.tokens):
    printer.put(new)
    total = seen + new.shape[1]
    feed = past | {
        "input_ids": new,
        "attention_mask": np.ones((1, total), "int64"),
        "position_ids": np.arange(seen, total)[None],
    }
    results = dict(zip(outputs, session.run(None, {x: feed[x] for x in inputs}), strict=True))
    # The session reads these where it wrote them.
    past = {name: results[name.replace("past_key_values", "present")] for name in past}
    new, seen = results["logits"][:, -1:].argmax(-1), total
    if new.item() == tokenizer.eos_token_id:
        break
printer.end()
