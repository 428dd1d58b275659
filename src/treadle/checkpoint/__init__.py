"""Checkpoints. Each trainer rank's `saver` stages its shards for a `writer` process. The run's `manager` commits them.

`store` and `tensors` are the format, which docs/failures.md states. Nothing in it is a pickle.
`remote` keeps it at a URL, and `plugin` has the user's own storage write the tensors.
"""
