"""Scoring: `grader` asks each reward's `pool` of processes, and each `worker` calls one of the `functions`.

`styles` calls those that were written for other systems, and `values` are what any of them can ask for.
"""
