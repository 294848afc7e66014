"""The families with recurrent layers."""

from vllm_ascend_spec import upstream

# vLLM's classes of these families would import it, and so this has to come before them.
upstream.import_linear_attention_without_devices()
