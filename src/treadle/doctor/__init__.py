"""`treadle doctor`: each path that depends on the device, run on this machine against a reference implementation."""
