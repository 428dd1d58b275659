"""Scoring: `grader` asks each reward's `pool` of processes, and each `worker` calls one of the `functions`."""
