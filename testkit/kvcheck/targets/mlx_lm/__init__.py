"""mlx-lm as a target, through its public API."""
