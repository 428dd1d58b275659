"""Scoring: `grader` asks each reward's pool of processes, and each `worker` calls one function.

`styles` has the values that they can ask for, and calls those that were written for other systems.
"""
