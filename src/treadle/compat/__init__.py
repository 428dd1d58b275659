"""What depends on a library's version or private names, in one file a library."""
