"""For a test that chooses its own operations: a checker, Hypothesis strategies and a state machine."""
