"""Runs start-up's trials on Huawei's own lowering of our Triton kernels, and prints JSON.

Each kernel goes through Triton-Ascend and all of the compiler's HFusion passes, which rewrite its
operations into those that the chip has. From there the vendor's execution engine takes it to LLVM,
and it runs on the CPU, one program after another. The later HIVM stage cannot be run so, because
the execution engine has no conversion for its `vcast` or its `vcmp`.
"""

import ctypes
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from llvmlite import binding as llvm
from triton.runtime.jit import JITFunction

from tests.support import lower

TRANSLATE = "mlir-translate-19"  # from Debian's mlir-19-tools; the vendor's wheel has no translator
# These are those of `--lower-for-cpu-runner-pipeline`, which itself takes only a host function.
TO_LLVM = """execution-engine-convert-hfusion-to-upstream empty-tensor-to-alloc-tensor
    one-shot-bufferize=allow-return-allocs-from-loops canonicalize convert-bufferization-to-memref
    annotation-lowering expand-strided-metadata convert-linalg-to-loops convert-scf-to-cf
    lower-affine arith-expand=include-bf16 convert-math-to-llvm finalize-memref-to-llvm
    convert-func-to-llvm convert-cf-to-llvm convert-index-to-llvm convert-arith-to-llvm
    reconcile-unrealized-casts"""
SCALARS = {"i1": ctypes.c_bool, "i32": ctypes.c_int32, "i64": ctypes.c_int64, "f32": ctypes.c_float}
_compiled = {}


def through(command, text):
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr[:400])
    return result.stdout


def with_working_not(module):
    """Writes each `vnot` as an exclusive or, as the vendor's CPU body of it changes nothing."""

    def as_xor(found):
        result, operand, kind, rest = found.groups()
        ones = f"%ones_{found.start()}"
        return (
            f"{ones} = arith.constant dense<{'true' if kind.endswith('i1>') else -1}> : {kind}\n"
            f"{result} = hfusion.elemwise_binary {{fun = #hfusion.binary_fn<vxor>}} "
            f"ins({operand}, {ones} : {kind}, {kind}){rest}"
        )

    return re.sub(r"(%\S+) = hfusion\S+ \S+ = \S+<vnot>} ins\((\S+) : (\S+)\)(.*)", as_xor, module)


def compile_for_cpu(kernel, types, constants, edit):
    """Returns the engine that holds the code, and the kinds of the function's parameters."""
    chip = lower.CHIPS["A2"]
    linalg = lower.to_linalg(kernel, types, constants, chip)
    log, _ = lower.compile_linalg(linalg, chip, "--mlir-print-ir-before=convert-hfusion-to-hivm")
    module = edit(re.findall(r"IR Dump [^\n]*\n(.*?\n}\n)", log, re.DOTALL)[-1])
    signature = re.search(rf"func\.func @{kernel.__name__}\(.*", module)[0]
    passes = [f"--{name}" for name in TO_LLVM.split()]
    module = through([lower.program("bishengir-opt"), *passes], with_working_not(module))
    # The translator knows none of the vendor's attributes, and no code depends on them.
    module = re.sub(r"(?m)^module attributes .*", "module {", module)
    module = re.sub(
        rf"llvm\.func @{kernel.__name__}\(.*",
        lambda line: re.sub(r"( attributes)? \{[^{}]*\}", "", line[0]),
        module,
    )
    code = llvm.parse_assembly(through([shutil.which(TRANSLATE), "--mlir-to-llvmir"], module))
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(features=llvm.get_host_cpu_features().flatten())
    engine = llvm.create_mcjit_compiler(code, machine)
    engine.finalize_object()
    return engine, re.findall(r"%arg\d+: (memref|\w+)", signature)


def as_arguments(kind, value):
    """A memref is passed as its allocation, its start, its offset, its size and its stride."""
    if kind != "memref":
        return [SCALARS[kind](value)]
    address = value.data_ptr() if torch.is_tensor(value) else 0
    return [ctypes.c_int64(each) for each in (address, address, 0, 0, 1)]


def run_launches_lowered(edit):
    def run(kernel, *args, grid, warmup, **kwargs):
        types, constants, values = lower.split_arguments(kernel, args, kwargs)
        key = repr((kernel, types, constants))
        if key not in _compiled:
            _compiled[key] = compile_for_cpu(kernel, types, constants, edit)
        engine, kinds = _compiled[key]
        function = ctypes.CFUNCTYPE(None)(engine.get_function_address(kernel.__name__))
        for program in range(*grid):
            # The compiler puts addresses of its own first, and the grid and the program last.
            given = [*values, *grid, 1, 1, program, 0, 0]
            given = [0] * (len(kinds) - len(given)) + given
            function(
                *(each for pair in zip(kinds, given, strict=True) for each in as_arguments(*pair))
            )

    JITFunction.run = run


def main(what):
    from vllm_ascend_spec.ascend import runtime
    from vllm_ascend_spec.ascend.attention.recurrent.sizes import StateSizes
    from vllm_ascend_spec.ascend.ops.verify import Rule
    from vllm_ascend_spec.ascend.trials import cause_of, kernels
    from vllm_ascend_spec.ascend.trials.model_sizes import ModelSizes

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    libraries = Path(shutil.which(TRANSLATE)).resolve().parents[1] / "lib"
    llvm.load_library_permanently(str(next(libraries.glob("libmlir_c_runner_utils.so*"))))
    runtime.current().compute_units = lambda: 40
    # A miscompile takes each exponential for a logarithm.
    swap = ("unary_fn<exp>", "unary_fn<log>") if what == "miscompiled" else ("", "")
    run_launches_lowered(lambda module: module.replace(*swap))
    sizes = ModelSizes(torch.bfloat16, 9000, 0, 4, 5000, recurrent=StateSizes(2, 4, 128, 128, 4, 3))
    trials = kernels.model_trials(sizes, Rule.BLOCK, torch.bfloat16)
    trials |= kernels.ngram_trials(sizes) | kernels.suffix_trials(sizes, keeps_replies=True)
    if what == "miscompiled":
        trials = {"output gate": trials["output gate"]}
    problems = dict.fromkeys(trials)
    for title, trial in trials.items():
        try:
            trial(torch.device("cpu"))
        except (AssertionError, RuntimeError) as error:
            problems[title] = cause_of(error)
    print(json.dumps(problems))


if __name__ == "__main__":
    main(sys.argv[1])
