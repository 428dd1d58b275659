"""Adapters to other libraries' environments and tools, one a file. `entry_points` imports each when it is named."""
