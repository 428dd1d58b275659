"""The built-in engine: `engine` takes requests, `scheduler` batches them, a model runner decodes, `sampler` draws."""
