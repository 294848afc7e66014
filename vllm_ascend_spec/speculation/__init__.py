"""Speculative decoding for any platform. It reaches a back end only through `backend.Backend`."""
