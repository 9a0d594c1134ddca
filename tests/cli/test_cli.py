import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from onnx_models import between_convolutions, model, run_in_onnxruntime
from support import assert_close, run

import tvm_layout_ext as tle
from tvm_layout_ext import cli
from tvm_layout_ext.backends.cpu.rewrites import quantized
from tvm_layout_ext.read.onnx.node import CONVERTERS
from tvm_layout_ext.runtime.runner import random_inputs
from tvm_layout_ext.session import cache

ROOT = Path(__file__).parents[2]
ONES = np.ones((1, 8, 6, 7), "float32")
MODEL = between_convolutions("b = Relu (a)", batch="n")


def save(path, onnx_model=MODEL):
    """With its weights in a file of their own."""
    copy = onnx.ModelProto.FromString(onnx_model.SerializeToString())
    path.with_suffix(".data").unlink(missing_ok=True)
    location = path.with_suffix(".data").name
    onnx.save(copy, path, save_as_external_data=True, size_threshold=0, location=location)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "net.onnx")

    def call(line):
        try:
            code = cli.main(line.split() if isinstance(line, str) else line)
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return call


def test_status():
    line = [sys.executable, "-m", "tvm_layout_ext", "status"]
    out = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    assert "These versions work together." in out
    assert "FRelaxInferLayout" in out


def test_explain(command):
    code, out, _ = command(
        "explain net.onnx --json --dot net.dot --shape x=1,8,6,7 --dtype float16"
    )
    assert code == 0
    assert json.loads(out)["ours"] == {"copies": 2, "bytes_copied": 2688, "casts": 2, "error": None}
    assert Path("net.dot").read_text().startswith("digraph")


def test_convert_and_read_back(command):
    assert command("convert net.onnx -o a.json --layout NCHW4c")[0] == 0
    assert command("convert a.json -o b.json --layout NCHW4c --shape x=1,8,6,7")[0] == 0
    mod = tvm.ir.load_json(Path("b.json").read_text())
    assert 'data_layout="NCHW4c"' in mod.script()
    assert list(mod["main"].params[0].ty.shape) == [1, 8, 6, 7]
    assert_close(run(mod, ONES), run_in_onnxruntime(MODEL, [ONES]))


def test_a_library_loads_without_the_package(command, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    code, out, err = command("compile net.onnx -o net.so --verify")
    assert (code, out.split()[-1]) == (0, "ok")
    assert "scheduling..." in err
    script = """
import numpy as np, tvm, tvm.runtime.vm
vm = tvm.runtime.vm.VirtualMachine(tvm.runtime.load_module("./net.so"), tvm.cpu())
np.save("y", vm["main"](tvm.runtime.tensor(np.ones((1, 8, 6, 7), "float32"))).numpy())
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_close([np.load("y.npy")], run_in_onnxruntime(MODEL, [ONES]))


FOREIGN = '{"kind":"llvm","mtriple":"riscv64-linux-gnu"}'


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.onnx", "is missing"),
        ("empty.onnx", "is empty"),
        ("cut.onnx", "no whole ONNX model"),
        ("text.onnx", "(9 bytes) is no whole ONNX model"),
        ("text.json", "no whole Relax module"),
        ("number.json", "no whole Relax module"),
        ("net.data", "no whole ONNX model"),
        ("elsewhere/net.onnx", "Put its data beside it"),
        ("custom.onnx", "Unheard"),
        ("text.pt2", "pip install torch"),
        ("net.onnx --shape y=1", "did you mean 'x'"),
        ("net.onnx --shape x=1,9,6,7", "does not fit"),
        ("net.onnx --shape x", "NAME=1,3,224,224"),
        ("net.onnx --layout nhwc", "did you mean 'NHWC'"),
        ("net.onnx --dtype int8", "choose from"),
        ("net.onnx --target nothing", "Give a TVM target"),
        (f"net.onnx --verify --target {FOREIGN}", "this CPU runs"),
        (f"net.onnx --target {FOREIGN}", "Set CXX"),
        ("net.onnx -o nowhere/net.so", "existing, writable folder"),
        ("net.onnx -o net.data", "which is read"),
        ("net.onnx -o link.onnx", "which is read"),
        ("net.onnx -o fine.onnx", "name of a model"),
        ("net.onnx -o model.bin", "exists and is no library"),
        ("net.onnx --depfile fine.onnx", "name of a model"),
        ("net.onnx --inputs small.npy", "is float32[1, 8], but"),
        ("net.onnx --depfile old.so", "two outputs"),
        ("net.onnx --inputs text.json", "no whole .npz"),
        ("net.onnx --inputs other.npz", "in other.npz, the model has no input 'y'"),
        ("net.onnx --inputs small.npz", "is float32[1, 8], but"),
        ("fine.onnx --verify --dtype float16", "Leave out --dtype"),
    ],
)
def test_failures_name_the_remedy_and_keep_the_output(command, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "torch", None)
    whole = MODEL.SerializeToString()
    files = {"empty.onnx": b"", "cut.onnx": whole[:300], "number.json": b"1", "old.so": b"old"}
    files |= dict.fromkeys(["text.onnx", "text.json", "text.pt2"], b"some text")
    files["custom.onnx"] = model("float[1] x", "float[1] y", "y = Unheard (x)").SerializeToString()
    # The two weights round to the same float16.
    close = np.float32([[1.0001, 1]])
    nodes = "p = MatMul (x, w) a, b = Split <axis = 1, num_outputs = 2> (p)"
    nodes += " d = Sub (a, b) y = Mul (d, big)"
    fine = model("float[4,1] x", "float[4,1] y", nodes, w=close, big=np.float32(1e4))
    files["fine.onnx"] = files["model.bin"] = fine.SerializeToString()
    for name, content in files.items():
        Path(name).write_bytes(content)
    os.link("net.onnx", "link.onnx")
    np.savez("other.npz", y=ONES)
    np.savez("small.npz", x=ONES[..., 0, 0])
    np.save("small.npy", ONES[..., 0, 0])
    Path("elsewhere").mkdir()
    shutil.copy("net.onnx", "elsewhere")
    before = set(os.listdir())

    code, out, err = command(f"compile -o old.so {arguments}")
    assert code != 0
    assert message in err
    assert not out
    assert Path("old.so").read_bytes() == b"old"
    assert set(os.listdir()) == before


def test_links_and_pipes_are_written_through(command):
    os.symlink("real.json", "link.json")
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert (
        command("convert net.onnx -o link.json")[0]
        == command("explain net.onnx --dot pipe")[0]
        == 0
    )
    assert Path("link.json").is_symlink() and Path("real.json").read_text().startswith("{")
    assert Path("pipe").is_fifo() and os.read(reader, 7) == b"digraph"
    os.close(reader)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_failed_write_blames_the_disk(command):
    code, _, err = command("convert net.onnx -o /dev/full")
    assert code == 1
    assert "cannot write /dev/full: No space left" in err


def test_verify_sees_a_misread_model(command, monkeypatch):
    np.savez("inputs.npz", x=ONES)
    code, out, _ = command("compile net.onnx -o libnet.so.1 --inputs inputs.npz --target llvm")
    assert (code, out.splitlines()[0]) == (0, "Compared with ONNX Runtime, on inputs.npz:")
    monkeypatch.setitem(CONVERTERS, "Relu", lambda _, x: x)
    code, _, err = command("compile net.onnx -o net.so --verify")
    assert code == 1
    assert "disagrees" in err


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_verify_has_a_reference_that_does_not_saturate(command, dtype):
    nodes = "y = QLinearConv (x, one, zero, w, one, none, step, zero)"
    constants = {"one": np.float32(1), "none": np.int8(0), "step": np.float32(4096)}
    weights = {"w": np.full((8, 8, 1, 1), 127, "int8"), "zero": np.zeros((), dtype), **constants}
    onnx.save(model(f"{dtype}[1,8,6,7] x", f"{dtype}[1,8,6,7] y", nodes, **weights), "bytes.onnx")
    np.savez("x.npz", x=np.full((1, 8, 6, 7), np.iinfo(dtype).max, dtype))
    code, out, _ = command("compile bytes.onnx -o bytes.so --inputs x.npz")
    assert code == 0
    assert "ONNX Runtime" in out


def test_verify_varies_the_indices_and_allows_a_flipped_rounding(command):
    nodes = """e = Gather (table, ids) t = Tanh (e)
        q, s, z = DynamicQuantizeLinear (t) y = DequantizeLinear (q, s, z)"""
    table = np.random.default_rng(0).standard_normal((50, 4000), "float32")
    onnx.save(model("int64[n] ids", "float[n,4000] y", nodes, table=table), "table.onnx")
    (ids,) = random_inputs(tle.load("table.onnx"))
    assert len(set(ids)) > 15 and max(ids) < 50
    assert command("compile table.onnx -o table.so --verify")[0] == 0


def two_quantized_layers():
    nodes = """q = QuantizeLinear (x, s, z) d = DequantizeLinear (q, s, z)
        a = DequantizeLinear (w, t) first = MatMul (d, a) r = Relu (first)
        middle = QuantizeLinear (r, s, z) e = DequantizeLinear (middle, s, z)
        second = MatMul (e, a) last = QuantizeLinear (second, s, z)
        y = DequantizeLinear (last, s, z)"""
    weight = np.random.default_rng(0).integers(-127, 128, (32, 32), "int8")
    constants = {"s": np.float32(1 / 64), "t": np.float32(1 / 400), "z": np.uint8(128), "w": weight}
    onnx.save(model("float[9,32] x", "float[9,32] y", nodes, **constants), "two.onnx")


def test_verify_lets_no_flipped_rounding_spread(command, monkeypatch):
    nodes = """r = Relu (x) q = QuantizeLinear (r, s, z) d = DequantizeLinear (q, s, z)
        y = Exp (d)"""
    coarse = model("float[2] x", "float[2] y", nodes, s=np.float32(1), z=np.uint8(0))
    onnx.save(coarse, "coarse.onnx")
    np.savez("x.npz", x=np.float32([2.5, 1]))
    monkeypatch.setitem(CONVERTERS, "Relu", lambda _, x: x * tvm.relax.const(1 + 1e-6, "float32"))
    code, out, _ = command("compile coarse.onnx -o coarse.so --inputs x.npz")
    assert code == 0 and "1 of 1 regions agree" in out


@pytest.mark.parametrize("suffix", ["onnx", "json"])
def test_verify_names_a_wrong_kernel(command, monkeypatch, suffix):
    two_quantized_layers()
    Path("two.json").write_text(tvm.ir.save_json(tle.load("two.onnx")))
    code, out, _ = command(f"compile two.{suffix} -o two.so --verify")
    assert code == 0 and "3 of 3 regions agree" in out

    def wrong_sums(graph, machine, data, call, weight, right=quantized._sums):
        is_second = data.values.name == "middle"
        return right(
            graph, machine, data, call, weight + is_second * np.eye(32, dtype="int16") * 20
        )

    monkeypatch.setattr(quantized, "_sums", wrong_sums)
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "0")
    code, _, errors = command(f"compile two.{suffix} -o wrong.so --verify")
    assert code == 1 and not Path("wrong.so").exists()
    assert "2 of 3 regions agree" in errors and "ends in 'last', with 'second'" in errors


def test_bench(command):
    code, out, _ = command("bench net.onnx --profile --shape x=1,8,6,7")
    assert code == 0
    assert re.match(r"[\d.]+ ms, the median of", out)
    assert re.search(r"% +[\d.]+ +1 +[\d.]+  1x6x7x8 -> 1x6x7x8 +convolution_relu", out)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake and a C++ compiler")
def test_cmake_builds_and_rebuilds_the_example(command, tmp_path):
    source, build = tmp_path / "my source", tmp_path / "my build"
    shutil.copytree(ROOT / "examples" / "cpp", source)
    path = source / "my model.onnx"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def call(*line):
        result = subprocess.run(line, capture_output=True, text=True, env=environment)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def check(onnx_model):
        assert "Compiling model" in call("cmake", "--build", build)
        printed = np.float32(call(build / "run_model", *"1867").split())
        assert_close([printed], [run_in_onnxruntime(onnx_model, [ONES])[0].ravel()])

    save(path)
    folder = command("--cmakedir")[1].strip()
    call("cmake", "-S", source, "-B", build, f"-Dtvm_layout_ext_DIR={folder}", f"-DMODEL={path}")
    check(MODEL)
    assert "Compiling model" not in call("cmake", "--build", build)

    # Only the external data changes.
    changed = onnx.ModelProto.FromString(MODEL.SerializeToString())
    changed.graph.initializer[0].raw_data = changed.graph.initializer[1].raw_data
    save(tmp_path / path.name, changed)
    shutil.copy(tmp_path / "my model.data", source)
    check(changed)
