"""The families with recurrent layers."""

from vllm_ascend_spec import upstream

# vLLM's classes of these families import its linear-attention kernels, which would open every
# visible device. So this has to run before any of those classes is imported.
upstream.import_linear_attention_without_devices()
