"""What differs by operating system: files, threads, signals, imports and child processes."""
