"""Fills vLLM's cache of what each architecture supports, in one process.

Left to itself, vLLM starts a process for each class, which takes as long as a test.

python -m tests.support.model_infos
"""

from vllm import ModelRegistry
from vllm.model_executor.models.registry import _LazyRegisteredModel, _ModelInfo
from vllm.plugins import load_general_plugins

from vllm_ascend_spec.ascend.families import FAMILIES
from vllm_ascend_spec.speculation.catalog import HEADS
from vllm_ascend_spec.speculation.methods.mtp.layers import MTP_LAYERS


def main():
    names = {*FAMILIES, *HEADS, *(layer.architecture for layer in MTP_LAYERS.values())}
    vllms_own = [ModelRegistry.models.get(name) for name in names]  # which a guest uses
    load_general_plugins()
    for model in [*vllms_own, *(ModelRegistry.models.get(name) for name in names)]:
        digest = isinstance(model, _LazyRegisteredModel) and model._get_module_hash()
        if digest and not model._load_modelinfo_from_cache(digest):
            info = _ModelInfo.from_model_cls(model.load_model_cls())
            model._save_modelinfo_to_cache(info, digest)


if __name__ == "__main__":
    main()
