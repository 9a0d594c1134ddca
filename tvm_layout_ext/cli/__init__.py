"""The command line."""

import argparse
import collections
import json
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi.libinfo
from tvm.target import Target, codegen

from .. import __version__, compat
from ..errors import UserError, failing_with, summary
from ..ir.runner import Runner, random_inputs
from ..layout.requests import read_requests
from ..pipeline import Job, build, optimize, read_target
from ..plugin.install import status
from ..read import load, source_files
from ..report.explain import explain
from ..verification import compare, tolerance_for
from . import files

PROGRAM = "tvm-layout-ext"


def _stage(name: str) -> None:
    if sys.stderr.isatty():
        print(f"{name}...", file=sys.stderr, flush=True)


def _read(options: argparse.Namespace, *outputs: Path | None) -> tvm.IRModule:
    for output in filter(None, outputs):
        files.check_output(output)
        if output.resolve() == options.model.resolve():
            raise UserError(f"{output} is the model itself. Name another file for the output.")
    _stage(f"reading {options.model}")
    return load(options.model, dict(options.shape))


def _status(_: argparse.Namespace) -> int:
    problem = compat.version_problem()
    print(f"{PROGRAM} {__version__}")
    print(f"apache-tvm {compat.TVM_VERSION}, apache-tvm-ffi {compat.FFI_VERSION}")
    print(problem or "These versions work together.")
    tally: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for attributes in status().values():
        for key, state in attributes.items():
            tally[key][state] += 1
    print("\nOperators, by whose attribute is registered:")
    for key, states in sorted(tally.items()):
        print(f"  {key:<23}" + ", ".join(f"{n} {state}" for state, n in sorted(states.items())))
    return 1 if problem else 0


def _explain(options: argparse.Namespace) -> int:
    mod = _read(options, options.dot)
    _stage("converting")
    report = explain(mod, options.layout, options.dtype)
    if options.dot:
        files.write_text(options.dot, report.to_dot())
    print(json.dumps(report.to_dict(), indent=2) if options.json else report)
    return 0


def _convert(options: argparse.Namespace) -> int:
    mod = _read(options, options.output)
    _stage("optimizing")
    mod = optimize(mod, options.layout, options.dtype)
    _stage(f"writing {options.output}")
    files.write_text(options.output, tvm.ir.save_json(mod))
    return 0


def _runs_here(target: Target) -> bool:
    host = read_target(None)
    architecture = str(host.attrs["mtriple"]).partition("-")[0]
    return (
        target.kind.name == "llvm"
        and str(target.attrs.get("mtriple", architecture)).startswith(architecture)
        and set(codegen.llvm_get_cpu_features(target)) <= set(codegen.llvm_get_cpu_features(host))
    )


def _verify(mod: tvm.IRModule, library: Path, dtype: str | None) -> None:
    _stage("verifying")
    with failing_with("cannot verify the model", "Give --shape, or leave out --verify."):
        inputs = random_inputs(mod)
        want, got = Runner(mod)(inputs), Runner(mod, tvm.runtime.load_module(library))(inputs)
    result = compare(want, got, tolerance_for(mod, dtype))
    if not result:
        remedy = "Leave out --dtype." if dtype else "Please report this model."
        raise UserError(
            f"the library disagrees with the model, and was not written.\n{result}\n{remedy}"
        )
    print(result)


def _compile(options: argparse.Namespace) -> int:
    output, target = options.output, read_target(options.target)
    if options.verify and (not _runs_here(target) or output.suffix == ".tar"):
        raise UserError("--verify needs a library that this CPU runs. Leave it or --target out.")
    mod = _read(options, output, options.depfile)
    with failing_with("TVM cannot compile the model", "Try fixed input shapes, with --shape."):
        executable = build(
            mod, Job.of(options.layout, options.dtype, target=target, on_stage=_stage)
        )

    def write(draft: Path) -> None:
        _stage(f"linking {output}")
        remedy = "Set CXX to a C++ compiler for the target, or write the objects with -o NAME.tar."
        with failing_with(f"cannot link {output}", remedy):
            executable.export_library(str(draft))
        if options.verify:
            _verify(mod, draft, options.dtype)

    files.write_whole(output, write)
    if options.depfile:
        paths = [output, *source_files(options.model)]
        names = [
            re.sub(r"([ #])", r"\\\1", f.absolute().as_posix()).replace("$", "$$") for f in paths
        ]
        files.write_text(options.depfile, f"{names[0]}: {' '.join(names[1:])}\n")
    return 0


def _cmake_dir() -> str:
    package = Path(__file__).resolve().parent.parent
    return str(package / "cmake" if (package / "cmake").is_dir() else package.parent / "cmake")


def _runtime_paths() -> str:
    root, ffi = Path(tvm.__file__).parent, tvm_ffi.libinfo
    includes = [root / "include", ffi.find_include_path(), ffi.find_dlpack_include_path()]
    libraries = [*root.glob("lib/libtvm_runtime.*"), *root.glob("lib/libtvm_runtime_extra.*")]
    lists = includes, [*libraries, ffi.find_libtvm_ffi()]
    return "\n".join(";".join(map(str, paths)) for paths in lists)


def _checked(check: Callable[[str], Any], hint: str = "") -> Callable[[str], str]:
    def parse(text: str) -> str:
        try:
            check(text)
        except Exception as error:
            raise argparse.ArgumentTypeError(summary(error) + hint) from None
        return text

    return parse


def _check_target(text: str) -> None:
    target = Target(text)
    cpu = target.attrs.get("mcpu") if target.kind.name == "llvm" else None
    if (
        cpu
        and cpu != "generic"
        and not codegen.llvm_is_valid_cpu(cpu, target.attrs.get("mtriple", ""))
    ):
        raise ValueError(f"LLVM knows no CPU {str(cpu)!r}")


def _shape(text: str) -> tuple[str, list[int]]:
    if not (match := re.fullmatch(r"(.+)=\s*([1-9]\d*(?:\s*,\s*[1-9]\d*)*)", text)):
        raise argparse.ArgumentTypeError(f"write it as NAME=1,3,224,224, not {text!r}")
    return match[1], [int(extent) for extent in match[2].split(",")]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(PROGRAM, description="Layout and precision for Apache TVM.")
    parser.add_argument("--version", action="version", version=__version__)
    for flag, answer, text in [
        ("--cmakedir", _cmake_dir, "print the folder of the CMake package"),
        ("--runtime-paths", _runtime_paths, argparse.SUPPRESS),  # for that package
    ]:
        parser.add_argument(flag, action="store_const", dest="answer", const=answer, help=text)
    commands = parser.add_subparsers(metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], int], text: str) -> Callable[..., Any]:
        sub = commands.add_parser(run.__name__.lstrip("_"), help=text, description=text)
        sub.set_defaults(run=run)
        return sub.add_argument

    def model_command(run: Callable[[argparse.Namespace], int], text: str) -> Callable[..., Any]:
        add = command(run, text)
        add("model", type=Path, metavar="MODEL", help="a .onnx, .pt2 or TVM .json file")
        layouts = "channels_last (the default), or a layout such as NHWC or NCHW16c"
        add("--layout", type=_checked(read_requests), default="channels_last", help=layouts)
        add("--dtype", choices=["float32", "float16", "bfloat16"], help="the type to compute in")
        fix = "fix the shape of a dynamic input; may be repeated"
        add(
            "--shape",
            type=_shape,
            action="append",
            default=[],
            metavar="NAME=1,3,224,224",
            help=fix,
        )
        return add

    command(_status, "show the versions and what is registered")
    add = model_command(_explain, "show the copies and casts that remain, and why")
    add("--json", action="store_true", help="print the report as JSON")
    add("--dot", type=Path, metavar="FILE", help="draw the graph as Graphviz DOT")
    add = model_command(_convert, "write the optimized module as TVM's JSON")
    add("-o", "--output", type=Path, required=True, metavar="OUT")
    add = model_command(_compile, "build a library that TVM's runtime loads")
    add("-o", "--output", type=Path, required=True, metavar="OUT.so")
    example = """ Give a TVM target, such as '{"kind": "llvm", "mcpu": "haswell"}'."""
    add(
        "--target", type=_checked(_check_target, "." + example), help="default: this CPU." + example
    )
    add("--verify", action="store_true", help="compare the library with the model on random inputs")
    add("--depfile", type=Path, metavar="FILE", help="list the files read, for Make or Ninja")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.answer:
        print(options.answer())
        return 0
    if "run" not in options:
        parser.error("give a command: status, explain, convert or compile")
    try:
        with (
            warnings.catch_warnings(record=True) as caught,
            failing_with("cannot process the model", "Check that TVM alone compiles it."),
        ):
            code = options.run(options)
    except UserError as error:
        print(f"{PROGRAM}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"{PROGRAM}: warning: {message}", file=sys.stderr)
    return code
