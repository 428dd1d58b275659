"""Triton's kernels. A CPU install has no Triton, so these are imported only once `choice.use_triton` has said yes.

A kernel's arguments are pointers and numbers, which are both tensors to Triton, and then its constants in capitals.
"""
