"""Chat templates, tokenisation and reply parsing: the only place where text and tokens are converted."""
