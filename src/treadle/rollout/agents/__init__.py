"""Episodes that a user's code plays against the gateway. Each process of a `pool` is a `worker` for one of `doors`."""
