"""Chooses the draft length. It imports neither vLLM nor torch, so a simulation can drive it.

steps.py        describes a step by the graphs that it runs.
sources.py      keeps the record of each source of draft tokens, by the length of its match.
acceptance.py   estimates how many draft tokens each request will accept.
trials.py       chooses the steps to time at start-up.
windows.py      keeps the times of real steps.
regression.py   fits both on a machine whose speed drifts.
costs.py        predicts a step's time from that fit.
forecast.py     combines acceptance and costs into tokens per second at any draft lengths.
ramp.py         limits the length at batch sizes that start-up has not timed.
exploration.py  now and then tries lengths that do not look best.
prices.py       tells the workers what a row and a draft step cost.
trimming.py     picks the draft tokens that are worth a row, for a worker that can cut the rest.
tuner.py        makes the decisions.
"""
