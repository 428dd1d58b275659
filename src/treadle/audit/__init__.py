"""Tests of the data and the rewards that need no weights.

`forms` finds the ways to write an answer, `probes` has one reward score written replies, and `rewards` judges those
scores. `data` looks for leaks and contradictions, and `samples` reads what a model really wrote.
"""
