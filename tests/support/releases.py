"""What the tests must know about the installed release of vLLM."""

import pytest

from vllm_ascend_spec.upstream.version import vllm_version

IS_0_35 = vllm_version() == "0.35.0"
HAS_DRAFT_SCALE = not IS_0_35
before_0_36 = pytest.mark.skipif(not IS_0_35, reason="holds only under vLLM 0.35")
since_0_36 = pytest.mark.skipif(IS_0_35, reason="needs vLLM 0.36: make test VLLM=0.36.0")


def skip_unless_vllm_ascend_runs():
    if not IS_0_35:
        reason = "vllm-ascend 0.35.0rc1 imports under vLLM 0.36, but fails in its first dummy step"
        pytest.skip(reason, allow_module_level=True)


def plan_workers_caches(*arguments):
    from vllm.v1.core import kv_cache_planning as planning

    if IS_0_35:
        return planning.get_kv_cache_configs(*arguments)
    return planning.plan_kv_cache(*arguments)[1]
