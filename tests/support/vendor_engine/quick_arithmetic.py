"""Makes Triton's interpreter several times faster, by remembering what its type checks decide.

The first operation on each pair of types goes through Triton, which says what type results. Later
ones go straight to NumPy. This is one of the short cuts, and is off where they are.
"""

from functools import cache

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_SIGNED, _UNSIGNED = {"int32", "int64"}, {"uint32", "uint64"}
_numpy_type_of = interpreter._get_np_dtype
_numpy_types, _fields = {}, {}


def _numpy_type(kind):
    scalar = kind.scalar
    if scalar.name not in _numpy_types:
        _numpy_types[scalar.name] = _numpy_type_of(scalar)
    return _numpy_types[scalar.name]


def _tensor(data, dtype, is_block):
    """Returns a `tl.tensor` without the cost of its constructor."""
    key = dtype.name, is_block and data.shape
    if key not in _fields:
        kind = tl.block_type(dtype, list(data.shape)) if is_block else dtype
        _fields[key] = vars(tl.tensor(None, kind))
    handle, tensor = object.__new__(TensorHandle), object.__new__(tl.tensor)
    handle.data, handle.dtype, handle.attr = data, dtype, {}
    tensor.__dict__ = {**_fields[key], "handle": handle}
    return tensor


def _plan(function, left, right, result):
    """Returns the same operation on arrays, or None for types that are left to Triton."""
    names = {left.name, right.name}
    if left.is_ptr() and function is np.add and right.name in _SIGNED:
        size = max(1, left.element_ty.primitive_bitwidth // 8)
        return lambda a, b: a + (b.astype(np.int64) * size).view(np.uint64)
    if function in _COMPARISONS.values():
        return function if names <= _SIGNED or names == {"fp32"} else None
    is_logical = names == {"int1"} and function.__name__.startswith("bitwise")
    if is_logical or names <= _SIGNED | _UNSIGNED | {"fp32"}:
        kind = _numpy_type(result)
        return lambda a, b: function(a.astype(kind, copy=False), b.astype(kind, copy=False))
    return None


def _remembering(checked, function):
    plans = {}

    def operate(left, right):
        other = right.value if isinstance(right, tl.constexpr) else right
        if is_tensor := isinstance(other, tl.tensor):
            dtype, data = other.dtype, other.handle.data
        elif isinstance(other, int | float):
            dtype = interpreter_semantic.to_tensor_type(other)
            data = np.array([other], _numpy_type(dtype))
        else:
            return checked(left, right)
        key = left.dtype.name, dtype.name, is_tensor
        plan, result_type = plans.get(key, (None, None))
        if plan:
            is_block = bool(left.shape or (is_tensor and other.shape))
            return _tensor(plan(left.handle.data, data), result_type, is_block)
        result = checked(left, right)
        if result_type is None:
            plans[key] = _plan(function, left.dtype, dtype, result.dtype), result.dtype
        return result

    return operate


@cache
def install():
    """Call it once the interpreter has patched the language."""
    for name, function in (_ARITHMETIC | _COMPARISONS).items():
        method = f"__{name}__"
        setattr(tl.tensor, method, _remembering(getattr(tl.tensor, method), function))
    interpreter._get_np_dtype = _numpy_type
