"""Another package's platform plugin, so that guest mode can run whole without an accelerator.

It borrows our CPU's operators. Like CUDA and vllm-ascend, it keeps vLLM's own speculators, graph
managers and rejection sampler, the last in Triton's interpreter.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
# Of a process in which the plugin is installed.
ENVIRONMENT = {
    "PYTHONPATH": f"{FOLDER}:{FOLDER.parents[2]}",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "ASCEND_SPEC_REHEARSAL": "0",
}


def register():
    return f"{__name__}.plugin.OtherPlatform"
