"""Runs the published vllm-ascend wheel on a CPU.

Its platform, worker, runner, attention, speculators, graph managers and sampler are its own. Only
what lies beneath them is replaced, which we call the seam:

- wheel.py makes a copy of the wheel that names the CPU as its device, and installs the seam.
- seam.py stands for torch_npu and Huawei's other packages, and runtime.py for `torch.npu`.
- graphs.py records and replays launches, on the emulator of our own back end.
- operators/ has a formula for each of the vendor's operators.
- triton_dialect.py has Triton's interpreter run the kernels that are written for Triton-Ascend.

The copy imports this package while vLLM is still choosing its platform, so imports here are late.
"""

import os
from pathlib import Path

SHORT_CUTS = "VENDOR_ENGINE_SHORT_CUTS"
DEFAULTS = {
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "num_gpu_blocks_override": None,
    "kv_cache_memory_bytes": 64 << 20,
    "async_scheduling": True,
}
GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY"}


def _late_variables(alone, short_cuts):
    """Returns the variables that nothing reads while vLLM and vllm-ascend are imported."""
    from tests.support.vendor_engine import wheel

    variables = {SHORT_CUTS: str(int(short_cuts))}
    if alone:
        variables["VLLM_PLUGINS"] = ",".join(wheel.plugins())
    return variables


def environment(alone=False, short_cuts=True):
    """Returns the variables under which vLLM, in any process, finds vllm-ascend and the seam.

    `alone` leaves our plugin out. For `short_cuts`, see short_cuts.py.
    """
    from tests.support import forking
    from tests.support.vendor_engine import wheel

    return _late_variables(alone, short_cuts) | {
        "PYTHONPATH": os.pathsep.join([wheel.prepared(), str(Path(__file__).parents[3])]),
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",  # Otherwise vLLM turns Triton off when it finds no driver.
        "TORCH_COMPILE_DISABLE": "1",  # Its compiler's back end needs CANN.
        "TORCHDYNAMO_DISABLE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        forking.PRELOAD: "tests.support.vendor_engine.preload",
    }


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
    shared = environment()
    return Engine(
        model, spec, env=shared, shared_env=shared, late_env=late | (env or {}), **options
    )
