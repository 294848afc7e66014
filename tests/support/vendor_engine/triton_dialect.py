"""Has Triton's interpreter run kernels that are written for Triton-Ascend."""

import inspect
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton._utils
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from tests.support.vendor_engine import graphs, quick_arithmetic, runtime, short_cuts

_COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}


def _block(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _number(value):
    return value.handle.data.item() if isinstance(value, tl.tensor) else int(value)


def _window(offsets, sizes, strides):
    numbers = (map(_number, each) for each in zip(offsets, sizes, strides, strict=True))
    return tuple(slice(start, start + size * step, step) for start, size, step in numbers)


def extract_slice(whole, offsets, sizes, strides):
    return _block(whole.handle.data[_window(offsets, sizes, strides)].copy(), whole.dtype)


def insert_slice(whole, part, offsets, sizes, strides):
    data = whole.handle.data.copy()
    data[_window(offsets, sizes, strides)] = part.handle.data
    return _block(data, whole.dtype)


def get_element(whole, indices):
    element = whole.handle.data[tuple(map(_number, indices))]
    return tl.tensor(TensorHandle(element.reshape(1), whole.dtype), whole.dtype)


# The module triton.language.extra.cann.extension.
EXTENSION = {each.__name__: each for each in (extract_slice, insert_slice, get_element)}


def _allow_blocks_of_any_size():
    def arange(semantic, start, end, *, ret_ty=None):
        return _block(np.arange(start, end, dtype=np.int32), tl.int32)

    TritonSemantic.arange = arange
    triton._utils.is_power_of_two = lambda size: size > 0


def _give_comparisons_their_type():
    """The interpreter gives them their operands' type, so `mask & (scalar > 0.0)` fails."""
    binary_op = InterpreterBuilder.binary_op

    def typed(builder, left, right, operation):
        if operation in _COMPARISONS:
            return TensorHandle(operation(left.data, right.data), tl.int1)
        return binary_op(builder, left, right, operation)

    InterpreterBuilder.binary_op = typed


def _compute_in_bfloat16():
    """The interpreter keeps bfloat16 as integers. It adds those, and rounds towards zero."""
    binary_op, cast = InterpreterBuilder.binary_op, InterpreterBuilder.cast_impl

    def widened(handle):
        if not handle.dtype.scalar.is_bf16():
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrowed(data):
        rounded = torch.from_numpy(np.array(data, np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def operate(builder, left, right, operation):
        if not left.dtype.scalar.is_bf16():
            return binary_op(builder, left, right, operation)
        result = binary_op(builder, widened(left), widened(right), operation)
        return result if operation in _COMPARISONS else narrowed(result.data)

    def convert(builder, source, kind):
        source = widened(source)
        return narrowed(source.data) if kind.scalar.is_bf16() else cast(builder, source, kind)

    InterpreterBuilder.binary_op, InterpreterBuilder.cast_impl = operate, convert
    InterpreterBuilder.get_bf16 = lambda builder, value: narrowed([value])


def _patch_the_language_once():
    """The interpreter patches it anew for each call, in case other kernels are compiled."""
    patch = interpreter._patch_lang

    @cache
    def once():
        patch(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        if short_cuts.are_taken():
            quick_arithmetic.install()
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = lambda kernel: once()


def _launch_as_operators():
    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        kernel = executor.fn
        body = partial(interpret, executor)
        if stand_in := short_cuts.stand_in_for(kernel):
            body = partial(_run_stand_in, stand_in, body, executor)
        graphs.launch(f"triton::{kernel.__name__}", body, args, kwargs)

    GridExecutor.__call__ = launch
    # The arguments are in the host's memory already.
    GridExecutor._init_args_hst = lambda executor, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *args: None


def _run_stand_in(stand_in, interpret, executor, /, *args, **kwargs):
    named = _defaults(executor.fn) | dict(zip(executor.arg_names, args, strict=False)) | kwargs
    grid = executor.grid(named) if callable(executor.grid) else executor.grid
    if stand_in(grid, SimpleNamespace(**named)) is NotImplemented:
        interpret(*args, **kwargs)


@cache
def _defaults(kernel):
    parameters = inspect.signature(kernel).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def install():
    _allow_blocks_of_any_size()
    _give_comparisons_their_type()
    _compute_in_bfloat16()
    _patch_the_language_once()
    _launch_as_operators()
    # Its checks for overflow take most of the time, and only a build for debugging reads them.
    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *args: None
    cores = {"num_aicore": runtime.CORES, "num_vectorcore": runtime.CORES}
    utilities = SimpleNamespace(get_device_properties=lambda device: cores)
    triton.runtime.driver.set_active(SimpleNamespace(utils=utilities))
