"""vLLM's `extract_hidden_states`, which saves a prompt's hidden states for training a head.

vLLM counts it as a speculative method, but it drafts nothing. So it has no record in
speculation/catalog.py, and runs under vLLM's own scheduler. See docs/own-head.md.
"""
