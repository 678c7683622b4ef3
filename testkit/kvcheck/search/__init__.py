"""The search loop and the shrinker, for cases of any level."""
