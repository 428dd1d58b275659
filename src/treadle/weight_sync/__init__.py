"""Weights on their way from the trainer to the engines: a stream of named tensors, in bounded buckets, checksummed."""
