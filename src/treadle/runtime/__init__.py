"""Where workers run. `workers` has the `Runtime` protocol, pools and groups, and `waiting` their deadlines and errors.

A launcher implements `Runtime`: `in_process`, `ray` and `torchrun`. No other package imports Ray.
"""
