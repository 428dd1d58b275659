"""The only crossing between text and tokens."""
