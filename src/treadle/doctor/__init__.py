"""`treadle doctor`: each path that depends on the device, run on this machine against its plain twin."""
