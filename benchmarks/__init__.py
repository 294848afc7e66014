"""`python -m benchmarks` measures the tables of docs/performance.md, which `tables.py` lists.

`step`, `tuner` and `false_winners` are commands of their own: `python -m benchmarks.step`.
"""
