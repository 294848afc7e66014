"""Chooses the draft length. It imports neither vLLM nor torch, so a simulation can drive it.

steps.py        describes a step by the graphs that it runs.
sources.py      keeps the record of each source of draft tokens, by the length of its match.
acceptance.py   estimates how many draft tokens each request will accept.
costs.py        fits a model of a step's time to the measured steps.
forecast.py     combines the two into tokens per second at any draft lengths.
ramp.py         limits the length until shorter ones have been timed.
exploration.py  now and then tries lengths that do not look best.
tuner.py        makes the decisions.
"""
