"""mistral.rs."""
