"""The table of all operators. A file in this folder adds the operator of its own name."""

from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from vllm_ascend_spec.ascend.ops.operators.operator import Operator

OPERATORS: dict[str, Operator] = {
    name: getattr(import_module(f"{__package__}.{name}"), name)
    for _, name, _ in iter_modules([str(Path(__file__).parent)])
    if name not in ("operator", "table")
}
