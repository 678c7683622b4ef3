"""Hugging Face transformers as a target, through its public API."""
