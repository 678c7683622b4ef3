"""The diagnosis of wrong logits, and which faults a model can show."""
