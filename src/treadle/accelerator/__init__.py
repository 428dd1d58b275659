"""Device handling and GPU fast paths. Each fast path is checked against a reference implementation before use."""
