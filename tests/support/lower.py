"""Lowers every Triton kernel that we launch on an NPU with Huawei's compiler, and prints JSON.

Runs with Triton-Ascend in place of Triton. It stops at the memory plan: only CANN makes objects.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ascendnpuir
import torch
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

CHIPS = {"A2": "Ascend910B3", "A3": "Ascend910_9382"}
OPTIONS = ("auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile")


def record_launches(work):
    """[(kernel, argument types, constants)] for what `work` launches, which does not run."""
    launches = []

    def record(kernel, *args, grid, warmup, num_warps=None, num_stages=None, **kwargs):
        bound = kernel.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        constexprs = {p.name for p in kernel.params if p.is_constexpr}
        constants = {k: v for k, v in bound.arguments.items() if k in constexprs or v is None}
        types = {k: mangle_type(v) for k, v in bound.arguments.items() if k not in constants}
        launches.append((kernel, types, constants))

    JITFunction.run = record
    work()
    return launches


def to_linalg(kernel, types, constants, chip):
    backend = compiler.AscendBackend(GPUTarget("npu", chip, 0))
    options, context = backend.parse_options({}), ir.context()
    ir.load_dialects(context)
    source = ASTSource(kernel, types, constants)
    code = source.make_ir(
        options, backend.get_codegen_implementation(), backend.get_module_map(), context
    )
    facts = dict(vars(options))
    code = compiler.ttir_to_linalg(
        compiler.make_ttir(code, facts, options), facts, options, named_ops=True
    )
    return compiler._parse_linalg_metadata(code, facts)[0]


def plan_memory(linalg, chip):
    program = Path(ascendnpuir.__file__).parent / "bin/bishengir-compile"
    flags = [f"--enable-{option}=true" for option in (*OPTIONS, "triton-kernel-compile")]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        # Tuning mode stops the compiler from retrying an overflow with its optimisations off.
        command = [program, "kernel.mlir", f"--target={chip}", "--enable-tuning-mode", *flags]
        command += [f"--save-temps={folder}", "-o", "kernel"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
        errors = [line for line in log.splitlines() if "error:" in line and "hivmc" not in line]
        planned = Path(folder, "module.hivm.opt.mlir")
        if errors or not planned.exists():
            return {"error": "\n".join(errors)[:600] or log[:600]}
        code = planned.read_text()
    addresses = dict(re.findall(r"(%\S+) = arith.constant (\d+) : i64", code))
    buffers = re.findall(r"pointer_cast\((.*?)\) : memref<([\dx]*)[a-z]+(\d+), \S+<ub>", code)
    ends = [
        int(addresses[start]) + math.prod(map(int, filter(None, shape.split("x")))) * int(bits) // 8
        for starts, shape, bits in buffers
        for start in starts.split(", ")
    ]
    capacity = int(re.search(r'"UB_SIZE", (\d+)', code)[1]) // 8
    return {"used": max(ends, default=0), "capacity": capacity}


def verification(vocabularies=(151_936,)):
    from tests.support.verification import random_batch
    from vllm_ascend_spec.ascend.ops.verify import Rule, ascend_body

    for vocab in vocabularies:
        for rule, full, dtype in [
            (Rule.MATCH, False, torch.bfloat16),
            (Rule.MATCH, False, torch.float32),
            (Rule.RATIO, True, torch.float16),
            (Rule.BLOCK, True, torch.float32),
            (Rule.BLOCK, False, torch.bfloat16),
        ]:
            ascend_body.verify(*random_batch(0, rule, full, vocab, dtype), cores=40)


def small_vocabularies():
    verification((32_000, 49_152))


def bookkeeping():
    from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import SampleState
    from vllm_ascend_spec.ascend.ops.fallbacks.table import FALLBACKS

    for fallback in FALLBACKS.values():
        if fallback.fused_on_ascend:
            for seed in range(3):
                fallback.run_on_sample(SampleState(seed), getattr(*fallback.place))


def lookups():
    """At the largest sizes that an NPU takes, and at two widths of search."""
    from vllm_ascend_spec.ascend.limits import MAX_DRAFT_TOKENS, MAX_KV_LEN
    from vllm_ascend_spec.ascend.ops.choice import Kernels
    from vllm_ascend_spec.ascend.ops.fallbacks import lookup
    from vllm_ascend_spec.ascend.ops.fallbacks.fallback import installed
    from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import SLOTS, SampleState

    w = SampleState(0)
    w.tokens = torch.zeros(SLOTS, MAX_KV_LEN, dtype=torch.int32)
    options = {"prompt_lookup_min": 2, "prompt_lookup_max": 24}
    options |= {"suffix_decoding_max_tree_depth": 24, "suffix_decoding_max_cached_requests": 9}
    for kind, corpus_tokens in [
        (lookup.NgramGPUSpeculator, 0),
        (lookup.SuffixSpeculator, 0),
        (lookup.SuffixSpeculator, 2**20),
    ]:
        options["suffix_decoding_corpus_tokens"] = corpus_tokens
        speculator = lookup.speculator_for(kind, w, MAX_DRAFT_TOKENS, **options)
        with installed(lookup.FAMILY, Kernels.TRITON):
            speculator.on_requests_finished({"0"})
        for blocks in (speculator.n_blocks, 3):
            speculator.n_blocks = blocks
            lookup.propose_with(speculator, w, Kernels.TRITON)


def delta_rule():
    from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import ascend_body, sample_inputs
    from vllm_ascend_spec.ascend.limits import STATE_KEY_SIZES

    for size in STATE_KEY_SIZES:
        ascend_body.delta_rule(*sample_inputs.mixed_batch(torch.device("cpu"), size), cores=40)


def oversized():
    from vllm_ascend_spec.ascend.ops.verify import ascend_body

    ascend_body.TILE = 32_768
    verification()


def describe(error):
    while error.__cause__:
        error = error.__cause__
    return str(getattr(error, "stderr", None) or error)[:600]


def main(work, limit):
    distinct = {repr(launch): launch for launch in record_launches(work)}
    jobs = {}
    with ThreadPoolExecutor(2) as pool:
        for kernel, types, constants in list(distinct.values())[:limit]:
            for name, chip in CHIPS.items():
                label = f"{name} {kernel.fn.__module__}.{kernel.__name__} {constants}"
                label += f" {types.get('logits', '')}"
                try:
                    linalg = to_linalg(kernel, types, constants, chip)
                except Exception as error:
                    jobs[label] = pool.submit(dict, error=describe(error))
                else:
                    jobs[label] = pool.submit(plan_memory, linalg, chip)
    print(json.dumps({label: job.result() for label, job in jobs.items()}))


if __name__ == "__main__":
    kinds = (verification, small_vocabularies, bookkeeping, lookups, delta_rule, oversized)
    work = {each.__name__: each for each in kinds}
    main(work[sys.argv[1]], 2 if sys.argv[1] == "oversized" else None)
