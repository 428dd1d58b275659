"""The built-in engine: `engine` takes requests, `scheduler` batches them, a decoder runs the model, `sampler` draws."""
