"""Running one case against one target, and gathering what the checks are shown."""
