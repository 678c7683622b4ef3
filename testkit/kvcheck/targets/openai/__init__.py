"""A completions endpoint that the user started."""
