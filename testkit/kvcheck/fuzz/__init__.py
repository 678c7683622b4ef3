"""Running cases: drawing, judging, shrinking and grouping."""
