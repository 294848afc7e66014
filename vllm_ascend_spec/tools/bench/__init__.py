"""Times set-ups of speculative decoding against plain decoding, for `bench` and benchmarks/.

A *set-up* is one speculative config at one draft length. `comparison.py` chooses the set-ups and
starts their engines, `turns.py` interleaves the engines in each round, `load.py` runs inside each
engine's process, `report.py` draws the conclusions, and `tables.py` and `plot.py` show them.
"""
