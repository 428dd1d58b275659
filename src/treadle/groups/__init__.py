"""torch process groups that can close their communicators and reopen them."""
