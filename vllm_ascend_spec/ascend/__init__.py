"""The back end for our own device, which is an Ascend NPU or the CPU back end that emulates one.

A step passes through worker.py, runner.py, graphs/step_graphs.py and sampler.py.
"""
