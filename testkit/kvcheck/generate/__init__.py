"""Drawing cases, from a seed or from Hypothesis."""
