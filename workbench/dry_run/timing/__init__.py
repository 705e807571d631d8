"""A dry run that measures the script's time, and scales up what it cuts short.

running.py      `TimedRun` hooks Keras, and ends the run when the budget does.
ledger.py       Every second is booked on a line of the user's.
repetition.py   Steps, epochs and loops are all cut and scaled up in one way.
calls.py        A call of `fit`, `evaluate` or `predict`.
loops.py        A `for` or `while` of the user's.
sampler.py      The time between the calls of Keras.
"""
