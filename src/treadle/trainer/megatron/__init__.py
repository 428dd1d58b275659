"""The Megatron back end: megatron-core's model, schedules, DDP and distributed optimizer.

`families` says what it can train, and needs no megatron-core. `layout` ties each local parameter to Hugging Face's
tensors, and loading, saving and syncing all follow from that, in `state`.
Without a GPU, `compat.megatron` must stub CUDA first.
"""
