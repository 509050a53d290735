"""Registers a user's op."""

import inspect
from typing import TypeVar, cast

from gpubench.backends.kernel import Origin
from gpubench.backends.registry import PLUGIN_KERNELS, baseline_backend
from gpubench.ops import OPS, PASSES, Op, is_built_in
from gpubench.plugin.kernels import function_maker, require
from gpubench.plugin.simple import FormulaOp, TorchOp

SomeOp = TypeVar("SomeOp", bound=type[Op])

_FORMS = {
    "shapes": 'def shapes(self): return {"x": self.shape, "y": self.shape}',
    "forward": "def forward(self, x): return ...",
}


def op(kind: SomeOp) -> SomeOp:
    """Class decorator: suites can then use the op by its `name`."""
    if not (inspect.isclass(kind) and issubclass(kind, Op)):
        raise TypeError("@plugin.op goes on a subclass of plugin.TorchOp, plugin.NumpyOp or plugin.Op")
    fields = cast(type[Op], kind).model_fields
    if "name" in fields or not isinstance(getattr(kind, "name", None), str):
        raise ValueError(f'op {kind.__name__} needs the name that suites call it by, with no type: name = "my_op"')
    if missing := sorted(kind.__abstractmethods__):
        forms = "; ".join(_FORMS[name] for name in missing if name in _FORMS)
        hint = f", as in: {forms}" if issubclass(kind, FormulaOp) else ". plugin.TorchOp and NumpyOp need only two"
        raise ValueError(f"op {kind.__name__} must define {', '.join(missing)}{hint}")
    if "passes" in fields or isinstance(kind.passes, str):
        raise ValueError(f'op {kind.__name__}: passes is a tuple with no type, as in: passes = ("forward",)')
    if typed := sorted(fields.keys() & kind.__class_vars__):  # as a field, a setting would be silently ignored
        raise ValueError(f"op {kind.__name__}: {typed[0]} is a setting of the op, so write it with no type")
    require("pass", kind.passes, PASSES)
    if not kind.stands_alone and "input" not in fields:
        raise ValueError(f"op {kind.__name__} needs the field `input: plugin.Image | plugin.Vector | plugin.Sequences`")
    # A plugin's op wins over a built-in one, so that no release can take a name that a plugin already uses.
    if OPS.get(kind.name, kind) is not kind and not is_built_in(OPS[kind.name]):
        raise ValueError(f"there is already an op called '{kind.name}'")
    OPS[kind.name] = kind
    if issubclass(kind, TorchOp):  # its reference is PyTorch's own way of doing it, and so its baseline
        maker = function_maker(kind.forward, name="builtin", origin=Origin.VENDOR, takes_op=True, may_be_inexact=True)
        for pass_ in kind.passes:
            PLUGIN_KERNELS[baseline_backend(), kind.name, pass_] = {"builtin": maker}
    return kind
