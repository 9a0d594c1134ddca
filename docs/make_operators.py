"""Rewrites operators.md from the registry."""

from pathlib import Path

import tvm

import tvm_layout_ext as tle
from tvm_layout_ext.layout.signature import NO_RULE
from tvm_layout_ext.precision.nodes import policy_of
from tvm_layout_ext.precision.policies import REASONS

PAGE = Path(__file__).with_name("operators.md")
HEADING = """# Operators

Generated from the registry by `python docs/make_operators.py`, under TVM {version}.

A layout rule is *added* where TVM has none, and *replaced* where it has one. An operator without a
rule runs in its original layout. A [precision policy](precision.md#policies) with no reason is
TVM's own.

| Operator | Layout rule | Precision policy |
|---|---|---|
"""


def page() -> str:
    status, rows = tle.status(), []
    for name in sorted(map(str, tvm.ir.Op.list_op_names())):
        rule = status.get(name, {}).get("FRelaxInferLayout")
        if rule or name in NO_RULE:
            policy = policy_of(name)
            precision = ": ".join(filter(None, [policy.name.lower(), REASONS.get((name, policy))]))
            layout = rule or f"none: {NO_RULE[name]}"
            rows.append(f"| `{name.removeprefix('relax.')}` | {layout} | {precision} |\n")
    return HEADING.format(version=".".join(tvm.__version__.split(".")[:2])) + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
