"""The fast paths of a GPU. Each has a plain twin, which it is compared with before it is trusted."""
