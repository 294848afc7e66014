"""Accounts for every tensor of a checkpoint: a target's or a drafter's, in floats or in int8.

vLLM leaves some missing weights uninitialised, and drops some that it does not know. A target then
gives wrong replies, and a drafter useless drafts, both without a sign. So each tensor in the files
must be one that the model reads or one that is known to be spare, and none may be missing.

    files.py       the names, shapes and types that the files hold
    expected.py    what a model reads, and targets.py and drafters.py for each kind of model
    accounting.py  holds the one against the other
    loading.py     does so in a worker, and gives vLLM just the tensors that are to be read
"""
