"""Scoring: `grader` asks each reward's pool of processes, and each `worker` calls one function.

`styles` has the values that they can ask for, and calls those that were written for other systems. Where a model
grades, `judge` has what it is asked, `api_judge` calls one at a URL, and `learned` those that the run loads.
"""
