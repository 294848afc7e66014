"""Accounts for every tensor in the checkpoint of a target or a drafter, quantized or not.

vLLM leaves some missing weights uninitialised, and drops some that it does not know. A target then
gives wrong replies, and a drafter useless draft tokens, both silently. So each tensor in the files
must be one that the model reads or one that is known to be spare, and none may be missing.

    targets.py     the tensors that a whole model, or its MTP layer, reads
    accounting.py  compares the files with the tensors that are expected
    loading.py     does so in a worker, and passes vLLM only the tensors that are to be read

speculation/checkpoint/ reads the files' headers, and speculation/methods/*/tensors.py lists the
tensors of each kind of head.
"""
