"""Makes a copy of vllm-ascend's wheel that runs on a CPU. Every line keeps its number."""

import re
import shutil
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple


class Rewrite(NamedTuple):
    reason: str
    pattern: str
    replacement: str
    files: str = "vllm_ascend/**/*.py"


REWRITES = [
    Rewrite(
        "Every process that finds the platform installs the seam first.",
        r"(?m)^import importlib.util$",
        "import importlib.util, tests.support.vendor_engine.seam as _seam; _seam.install()",
        "vllm_ascend/__init__.py",
    ),
    Rewrite(
        "Nothing can be pinned without an accelerator.",
        r'pin_memory=(True|[\w.]+\.type == "npu")',
        "pin_memory=False",
    ),
    Rewrite(
        "For the same reason, vLLM must not pin anything.",
        r"(def is_pin_memory_available\(cls\):\s+return) True",
        r"\1 False",
        "vllm_ascend/platform.py",
    ),
    Rewrite(
        "vLLM would then pass over the buffers that vllm-ascend gives it on an NPU.",
        r"(?m)^(vllm.v1.worker.gpu.buffer_utils).UvaBuffer = UvaBufferWrapper$",
        r"\g<0>; \1.is_uva_available = lambda: True",
        "vllm_ascend/patch/worker/patch_uva.py",
    ),
    Rewrite(
        "The device's type becomes a builtin that equals 'cpu', and that the audit tells from it.",
        r"""(?<![\w"'])(?<!\(torch, )(["'])npu\1""",
        "__NPU__",
    ),
    Rewrite(
        "A capture reads host tensors that were made just before it, such as the ranks' sizes.",
        r"with torch_cuda_wrapper\(\), communicator_switch\(\)",
        r'\g<0>, __import__("vllm_ascend")._seam.audit.MarkHostTensors()',
        "vllm_ascend/worker/v2/model_runner.py",
    ),
    Rewrite("A numbered device is the CPU too.", r'f"npu:', 'f"cpu:'),
    Rewrite("Its operators are dispatched for the CPU.", r'"PrivateUse1"', '"CPU"'),
    Rewrite("Collectives go over gloo.", r'"hccl"', '"gloo"'),
    Rewrite(
        "Binding a worker to the cores near its NPU would act on this machine.",
        r"(enable_cpu_binding: bool =) True",
        r"\1 False",
        "vllm_ascend/ascend_config.py",
    ),
    Rewrite(
        "Printing from a graph is an operator of its C++ extension, which only a developer calls.",
        r"(?m)^(_DEVICE_PRINT_OP_REGISTERED =) False",
        r"\1 True",
        "vllm_ascend/utils.py",
    ),
    Rewrite(
        "float32, which tests use for exact replies, takes the recurrent prefill of bfloat16.",
        r"query_non_spec.dtype == torch.bfloat16",
        "query_non_spec.dtype in (torch.bfloat16, torch.float32)",
        "vllm_ascend/attention/gdn.py",
    ),
    Rewrite(
        "It also stays float32 in the prefill of latent attention, whose operators take one type.",
        r"need_dtype_convert = original_dtype != torch.bfloat16",
        "need_dtype_convert = original_dtype not in (torch.bfloat16, torch.float32)",
        "vllm_ascend/attention/mla_v1.py",
    ),
    Rewrite(
        "Each worker would leave a log in the user's home.",
        r"_file_logging_configured = False",
        "_file_logging_configured = True",
        "vllm_ascend/logger.py",
    ),
    Rewrite(
        "Each engine would leave its settings in the working directory.",
        r'Path\(os.getcwd\(\)\) / "runtime"',
        'Path(__import__("tempfile").gettempdir(), "vllm-ascend-runtime")',
        "vllm_ascend/observability/runtime_config/config.py",
    ),
    Rewrite(
        "This plugin writes a profiler's settings into the user's home.",
        r"(?m)^ascend_service_profiling = .*",
        "",
        "*.dist-info/entry_points.txt",
    ),
]


def _prepare(folder):
    from tests.support import vendor

    binaries = shutil.ignore_patterns("*.so", "_cann_ops_custom", "__pycache__")
    shutil.copytree(vendor.vllm_ascend_folder(), folder, ignore=binaries, dirs_exist_ok=True)
    for rewrite in REWRITES:
        matches = 0
        for path in folder.glob(rewrite.files):
            text, count = re.subn(rewrite.pattern, rewrite.replacement, path.read_text("utf-8"))
            if count:
                path.write_text(text, "utf-8")
            matches += count
        assert matches, f"The wheel no longer has what this rewrites: {rewrite}"


@cache
def prepared():
    """Returns the folder of the copy, to be put on the path."""
    from tests.support import vendor
    from tests.support.checkpoints import cached_folder

    return cached_folder(f"{Path(vendor.vllm_ascend_folder()).name}-on-cpu", _prepare, __file__)


def plugins():
    """Returns the names of vllm-ascend's own plugins."""
    (package,) = distributions(name="vllm-ascend", path=[prepared()])
    return sorted(package.entry_points.names)
