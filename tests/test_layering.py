"""Imports run one way, down the table in docs/architecture.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "tvm_layout_ext"


def imported(path):
    """The top-level parts of the package that a file imports from."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [
                *path.relative_to(PACKAGE).parts[: -node.level],
                *filter(None, (node.module or "").split(".")),
            ]
            yield from base[:1] or (
                alias.name for alias in node.names if alias.name != "__version__"
            )


def test_imports_follow_the_table():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    table = page[page.index("| In `tvm_layout_ext/`") :].partition("\n\n")[0]
    order = [
        name
        for row in table.splitlines()[2:]
        for name in re.findall(r"`(\w+)(?:\.py|/)`", row.split("|")[1])
    ]
    paths = [
        path
        for path in PACKAGE.rglob("*.py")
        if not path.relative_to(PACKAGE).parts[0].startswith("_")
    ]
    owners = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in paths}
    assert set(order) == set(owners.values())
    upward = [
        (str(path), name)
        for path in paths
        for name in imported(path)
        if order.index(name) < order.index(owners[path])
    ]
    assert not upward


def test_only_compat_knows_ffi_keys_and_only_the_registry_writes_attributes():
    for pattern, owner in (
        (r"ir\.make_node|ffi\.make_node|get_global_func", "compat.py"),
        (r"set_attr\(", "registry.py"),
    ):
        assert {
            path.name
            for path in PACKAGE.rglob("*.py")
            if re.search(pattern, path.read_text(encoding="utf-8"))
        } == {owner}
