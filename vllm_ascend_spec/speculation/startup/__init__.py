"""Times a few steps at start-up, from which the tuner starts. tuner/trials.py chooses them.

timing.py   decides whether to time, and keeps the ranks in step.
batch.py    runs one step of made-up requests in a worker.
"""
