"""What the back end knows about a CPU: its instruction sets, registers and caches."""

import contextlib
import functools
import re
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm.target import Target, codegen

from ...compat import host_cpu_features
from ...errors import failing_with


@dataclass(frozen=True)
class Machine:
    features: frozenset[str]  # as LLVM names them
    vector_bytes: int
    registers: int
    # The data caches of one core, in bytes.
    level1: int = 32 << 10
    level2: int = 512 << 10

    @staticmethod
    def of(target: Target) -> "Machine":
        return _machine(str(target))

    def lanes(self, dtype: object) -> int:
        """Narrower types are computed in 32 bits, or feed something that is."""
        return self.vector_bytes // max(4, tvm.DataType(str(dtype)).itemsize)

    def widens(self, dtype: str) -> bool:
        """Whether it turns a vector of this type into float32 at once, and not bit by bit."""
        return dtype != "float16" or not self.features.isdisjoint({"f16c", "neon"})

    @property
    def follows_streams(self) -> bool:
        """Whether one row reads its weights faster unaided, as on AMD cores before AVX-512."""
        return "sse4a" in self.features and "avx512f" not in self.features

    @property
    def room_for_weights(self) -> int:
        """In the cache, for a panel that is in use. The next panel and the data need room too."""
        return self.level2 // 4

    @property
    def room_for_rows(self) -> int:
        """In the cache, for the data or the sums of a task."""
        return self.level2 // 3

    def outgrows_cache(self, size: float) -> bool:
        """Whether so many bytes leave a core's cache before their next use. They get half of it."""
        return size > self.level2 // 2


def _host_caches() -> dict[str, int]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = (
                (folder / name).read_text().strip() for name in ("level", "type", "size")
            )
            if kind != "Instruction" and level in ("1", "2"):
                sizes[f"level{level}"] = int(size.removesuffix("K")) << 10
    return sizes


@functools.cache
def _machine(description: str) -> Machine:
    target, host = Target(description), host_target()
    features, is_arm = frozenset(instruction_sets(target)), architecture(target) == "aarch64"
    is_host = target.attrs.get("mcpu") == host.attrs["mcpu"]
    caches = _host_caches() if is_host else {"level2": 1 << 20} if "avx512f" in features else {}
    if "avx512f" in features:
        return Machine(features, 64, 32, **caches)
    return Machine(features, 32 if "avx" in features else 16, 32 if is_arm else 16, **caches)


@functools.cache
def host_target() -> Target:
    """LLVM names a CPU by its model number, which virtual machines falsify. So the name only
    tunes the code, and the instruction sets are those that the CPU itself reports. AMX is not
    added, since that would ask for it."""
    cpu, triple = codegen.llvm_get_system_cpu(), codegen.llvm_get_system_triple()
    named = {"kind": "llvm", "mcpu": str(cpu), "mtriple": str(triple)}
    promised = set(map(str, codegen.llvm_get_cpu_features(Target(named))))
    # Sorted, the removals come last, and so no addition brings back a set that it implies.
    corrections = sorted(
        ("+" if is_present else "-") + name
        for name, is_present in host_cpu_features().items()
        if is_present != (name in promised) and not (is_present and name.startswith("amx"))
    )
    return Target(named | ({"mattr": corrections} if corrections else {}))


def host_with_amx() -> Target:
    host = dict(host_target().export())
    others = [name for name in host.get("mattr", ()) if "amx" not in name]
    return Target(host | {"mattr": [*others, *(f"+{name}" for name in _AMX)]})


def parse_target(given: object) -> Target:
    """TVM itself takes an unknown CPU for the most basic one."""
    remedy = """Give a TVM target, such as '{"kind": "llvm", "mcpu": "haswell"}'."""
    with failing_with(f"cannot use the target {given}", remedy):
        target = Target(given)
        cpu = target.attrs.get("mcpu", "generic") if target.kind.name == "llvm" else "generic"
        if cpu != "generic" and not codegen.llvm_is_valid_cpu(cpu, triple(target)):
            raise ValueError(f"LLVM knows no CPU {str(cpu)!r}")
    return target


# The instruction sets that generated code may use. LLVM lists a CPU's tuning flags among its
# features too, and the sets that only a kernel or an intrinsic would ask for.
_INSTRUCTIONS = re.compile(
    r"sse[34].*|ssse3|avx.*|fma4?|xop|f16c|bmi2?|lzcnt|popcnt|movbe|gfni|egpr|ndd"
    r"|neon|fullfp16|fp16fml|dotprod|bf16|i8mm|sve2?|lse"
)
_AMX = "amx-int8", "amx-bf16"


def _amx_asked_for(target: Target) -> set[str]:
    """Its microkernels have run only in emulation, so naming a CPU that has it is not enough."""
    named = set(map(str, target.attrs.get("mattr", ())))
    asked = {name for name in _AMX if not named.isdisjoint({f"+{name}", "+amx-tile"})}
    is_linux = asked and architecture(target) == "x86_64" and "linux" in triple(target)
    return asked if is_linux else set()


def instruction_sets(target: Target) -> set[str]:
    features = set(map(str, codegen.llvm_get_cpu_features(target)))
    return set(filter(_INSTRUCTIONS.fullmatch, features)) | features & _amx_asked_for(target)


def lacking_here(target: Target) -> set[str]:
    present = {name for name in _AMX if host_cpu_features().get(name)}
    return instruction_sets(target) - instruction_sets(host_target()) - present


def triple(target: Target) -> str:
    return str(target.attrs.get("mtriple", host_target().attrs["mtriple"]))


def architecture(target: Target) -> str:
    return triple(target).partition("-")[0].replace("arm64", "aarch64")


def runs_here(target: Target) -> bool:
    host = host_target()
    is_alike = target.kind.name == "llvm" and architecture(target) == architecture(host)
    return is_alike and not lacking_here(target)
