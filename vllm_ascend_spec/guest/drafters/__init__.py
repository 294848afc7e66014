"""What a guest does to the drafter that its platform loads.

install.py     wraps the speculator's `load_model`, and calls the rest
watch.py       sees which tensors a loader reads, and which parameters it writes
weights.py     refuses or warns about what was not loaded
biases.py      loads the `fc.bias` of an EAGLE head, which vLLM drops
vocabulary.py  restricts the drafter to `draft_vocabulary`
refusals.py    the configurations that cannot take `draft_vocabulary`
"""
