"""The built-in engine: `engine` takes requests, `scheduler` batches them, a runner runs the model, `sampler` draws."""
