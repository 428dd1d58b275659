"""Workers on Ray: `connection` reaches a cluster, a `pool` holds devices, and `workers` run on them, each in a `host`.

No other package imports Ray, and this one only does so once a cluster is asked for.
"""
