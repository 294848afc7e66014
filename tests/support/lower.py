"""Lowers every Triton kernel that we launch on an NPU with Huawei's compiler, and prints JSON.

Runs with Triton-Ascend in place of Triton. It stops at the memory plan: only CANN makes objects.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import ascendnpuir
import torch
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

CHIPS = {"A2": "Ascend910B3", "A3": "Ascend910_9382"}
SHARE = 0.6  # of the on-chip buffer. The rest is for what a later compiler may add.
OPTIONS = ("auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile")


def split_arguments(kernel, args, kwargs):
    """Returns a launch's argument types and its constants by name, and the arguments' values."""
    bound = kernel.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    constexprs = {p.name for p in kernel.params if p.is_constexpr}
    constants = {k: v for k, v in bound.arguments.items() if k in constexprs or v is None}
    values = {k: v for k, v in bound.arguments.items() if k not in constants}
    return {k: mangle_type(v) for k, v in values.items()}, constants, list(values.values())


def record_launches(work):
    """[(kernel, argument types, constants)] for what `work` launches, which does not run."""
    launches = []

    def record(kernel, *args, grid, warmup, num_warps=None, num_stages=None, **kwargs):
        launches.append((kernel, *split_arguments(kernel, args, kwargs)[:2]))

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


def program(name):
    return Path(ascendnpuir.__file__).parent / "bin" / name


def compile_linalg(linalg, chip, *more_flags):
    """Returns the compiler's log, and its last module if it got as far as a memory plan."""
    flags = [f"--enable-{option}=true" for option in (*OPTIONS, "triton-kernel-compile")]
    flags += ["--mlir-print-ir-module-scope", "--mlir-disable-threading", *more_flags]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        # Tuning mode stops the compiler from retrying an overflow with its optimisations off.
        command = [program("bishengir-compile"), "kernel.mlir", f"--target={chip}", *flags]
        command += ["--enable-tuning-mode", f"--save-temps={folder}", "-o", "kernel"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
        planned = Path(folder, "module.hivm.opt.mlir")
        return log, planned.read_text() if planned.exists() else None


def last_dump(log, function):
    """Returns the last module that the compiler printed for a pass over this function."""
    dumps = re.findall(rf"IR Dump [^\n]*@{function}\) //-+ //\n(.*?\n}}\n)", log, re.DOTALL)
    return dumps[-1]


def errors_in(log):
    return "\n".join(line for line in log.splitlines() if "error:" in line and "hivmc" not in line)


def with_room_held_back(module, function, size):
    """Gives the function an on-chip buffer of `size` bytes that lives from its start to its end."""
    kind = f"memref<{size // 4}xf32, #hivm.address_space<ub>>"
    use = f"hivm.hir.vbrc ins(%nought : f32) outs(%held : {kind})\n"
    start = f"%nought = arith.constant 0.0 : f32\n%held = memref.alloc() : {kind}\n{use}"
    body = rf"(func\.func @{function}\([^\n]*\n)(.*?\n)(    return\n)"
    changed, count = re.subn(body, rf"\1{start}\2{use}\3", module, flags=re.DOTALL)
    assert count == 1
    return changed


def plan_memory(linalg, name, chip):
    """Plans the kernel twice: as on a chip, and then within SHARE of the on-chip buffer.

    The first plan's size says little, since the planner reuses memory only once it runs out.
    """
    log, code = compile_linalg(linalg, chip, "--mlir-print-ir-before=hivm-plan-memory")
    if errors_in(log) or code is None:
        return {"error": errors_in(log)[:600] or log[:600]}
    capacity = int(re.search(r'"UB_SIZE", (\d+)', code)[1]) // 8
    # A kernel with matrix products is split in two, and its vector half has the on-chip buffer.
    function = f"{name}_mix_aiv" if f"@{name}_mix_aiv" in code else name
    held_back = math.ceil(capacity * (1 - SHARE) / 32) * 32
    module = with_room_held_back(last_dump(log, function), function, held_back)
    # The matrix half has been planned by then, and a second time would crash the planner.
    module = re.sub(rf"  func\.func @{name}_mix_aic\(.*?\n  }}\n", "", module, flags=re.DOTALL)
    command = [program("bishengir-opt"), "--hivm-plan-memory"]
    replanned = subprocess.run(command, input=module, capture_output=True, text=True)
    if replanned.returncode:
        return {"error": f"within {SHARE:.0%}: {replanned.stderr[:600]}"}
    calls = Counter(re.findall(r"call @(\w+)", code))
    return {"capacity": capacity, "calls": calls}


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


def recurrent():
    """At Qwen3.5-27B's numbers of heads, and at every size of head that we serve."""
    from vllm_ascend_spec.ascend.attention.recurrent import sample_inputs
    from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import ascend_body, ascend_chunks
    from vllm_ascend_spec.ascend.attention.recurrent.gating import ascend_body as gating
    from vllm_ascend_spec.ascend.attention.recurrent.sizes import StateSizes
    from vllm_ascend_spec.ascend.limits import STATE_KEY_SIZES

    cpu, dtypes = torch.device("cpu"), (torch.float32, torch.float16, torch.bfloat16)
    for key_size, value_size, dtype in zip(STATE_KEY_SIZES, (32, 96, 128), dtypes, strict=True):
        sizes = StateSizes(16, 48, key_size, value_size, taps=4, max_k=3)
        rows, recent, states, batch = sample_inputs.delta_rule_inputs(cpu, sizes)
        output = ascend_body.delta_rule(rows, recent, states, batch)
        ascend_chunks.finish_prompts(rows, states, batch, output)
        gating.prepare_rows(*sample_inputs.convolution_inputs(cpu, sizes, dtype))
        gating.gate_output(*sample_inputs.output_gate_inputs(cpu, sizes, dtype))


def with_tiles_of(size):
    from vllm_ascend_spec.ascend.ops.verify import ascend_body

    ascend_body.TILE = size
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
                    jobs[label] = pool.submit(plan_memory, linalg, kernel.__name__, chip)
    print(json.dumps({label: job.result() for label, job in jobs.items()}))


if __name__ == "__main__":
    kinds = (verification, small_vocabularies, bookkeeping, lookups, recurrent)
    work = {each.__name__: (each, None) for each in kinds}
    work["crowded"] = partial(with_tiles_of, 4096), 3
    work["oversized"] = partial(with_tiles_of, 32_768), 2
    main(*work[sys.argv[1]])
