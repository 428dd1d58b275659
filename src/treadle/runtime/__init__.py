"""Where workers run. `workers` has the `Runtime` protocol, pools and groups, and `waiting` their deadlines and errors.

A launcher is one file that implements `Runtime`: `in_process` and `ray`. No other package imports Ray.
"""
