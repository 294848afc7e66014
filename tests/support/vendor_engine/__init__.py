"""Runs the published vllm-ascend wheel on a CPU.

Its platform, worker, runner, attention, speculators, graph managers and sampler are its own. Only
what lies beneath them is replaced, which we call the seam:

- wheel.py makes a copy of the wheel that names the CPU as its device, and installs the seam.
- seam.py stands for torch_npu and Huawei's other packages, and runtime.py for `torch.npu`.
- graphs.py records and replays launches, on the emulator of our own back end.
- collectives.py puts gloo in the place of HCCL.
- operators/ has a formula for each of the vendor's operators.
- triton_dialect.py has Triton's interpreter run the kernels that are written for Triton-Ascend.

The copy imports this package while vLLM is still choosing its platform, so imports here are late.
"""

import json
import os
from pathlib import Path

SHORT_CUTS = "VENDOR_ENGINE_SHORT_CUTS"
PATIENCE = "VENDOR_ENGINE_PATIENCE"  # the seconds that a rank waits for another; by default 60
DEFAULTS = {
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "num_gpu_blocks_override": None,
    "kv_cache_memory_bytes": 64 << 20,
    "async_scheduling": True,
}
_SIZES = ("max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes")
GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY"}


def _late_variables(alone, short_cuts):
    """Returns the variables that nothing reads while vLLM and vllm-ascend are imported."""
    from tests.support import releases
    from tests.support.vendor_engine import wheel

    releases.skip_unless_vllm_ascend_runs()
    # Steps are slow here, and most tests dictate their lengths.
    variables = {SHORT_CUTS: str(int(short_cuts)), "ASCEND_SPEC_STARTUP_TIMING": "0"}
    if alone:
        variables["VLLM_PLUGINS"] = ",".join(wheel.plugins())
    return variables


def _early_variables():
    """Returns the others, by sorted names. They are those of the one fork server."""
    from tests.support import forking
    from tests.support.vendor_engine import wheel

    variables = {
        "PYTHONPATH": os.pathsep.join([wheel.prepared(), str(Path(__file__).parents[3])]),
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",  # Otherwise vLLM turns Triton off when it finds no driver.
        "TORCH_COMPILE_DISABLE": "1",  # Its compiler's back end needs CANN.
        "TORCHDYNAMO_DISABLE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        forking.PRELOAD: "tests.support.vendor_engine.preload",
    }
    return dict(sorted(variables.items()))


def environment(alone=False, short_cuts=True):
    """Returns the variables under which vLLM, in any process, finds vllm-ascend and the seam.

    `alone` leaves our plugin out. For `short_cuts`, see short_cuts.py.
    """
    return _early_variables() | _late_variables(alone, short_cuts)


def on_vllm_ascend(model, spec=None, alone=False, *, short_cuts=True, env=None, **options):
    """Returns an `Engine` on vllm-ascend's worker, by default in graphs and asynchronous.

    `env` is set after vLLM has been imported. A `compilation_config` is merged into the default.
    """
    from tests.support.engines import Engine

    options = DEFAULTS | options
    if not Path(model, "tokenizer.json").exists() and Path(model).is_dir():
        options.setdefault("skip_tokenizer_init", True)
    graphs = options.get("compilation_config", {})
    if not options.get("enforce_eager"):
        if "cudagraph_capture_sizes" not in graphs:
            sizes = sorted({1, min(4, most := options["max_num_seqs"]), most})
            graphs = {"decode_cudagraph_capture_request_sizes": sizes} | graphs
        graphs = GRAPHS | graphs
    options["compilation_config"] = graphs
    late = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"} | _late_variables(alone, short_cuts)
    shared = _early_variables()
    return Engine(
        model, spec, env=shared, shared_env=shared, late_env=late | (env or {}), **options
    )


def serving_on_vllm_ascend(model, spec=None, *flags, alone=False, program=None, **env):
    """Returns a context with `vllm serve` on vllm-ascend, of the sizes that `on_vllm_ascend` has.

    It is the front end for data parallelism. `flags` override the defaults. The server is forked,
    unless a `program` is named.
    """
    from tests.support.servers import serving

    own = [f"--{name.replace('_', '-')}={DEFAULTS[name]}" for name in _SIZES]
    if not any(flag.startswith(("-cc", "--compilation-config", "--enforce-e")) for flag in flags):
        own += ["-cc.cudagraph_mode=FULL_DECODE_ONLY"]
        own += ["-cc.decode_cudagraph_capture_request_sizes=[1,4]"]
    own += [f"--speculative-config={json.dumps(spec)}"] if spec else []
    return serving(model, *own, *flags, program=program, **environment(alone) | env)
