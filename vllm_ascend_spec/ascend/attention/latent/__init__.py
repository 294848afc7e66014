"""Latent attention (MLA), and its sparse form (DSA).

kind.py     what start-up checks and completes in the config
sharing.py  which layers reuse an earlier layer's choice of keys
layer.py    the layer, which replaces vLLM's
indexer.py  the part of a sparse layer that chooses its keys
caches.py   the paged caches of both, and their metadata
"""
