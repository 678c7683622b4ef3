"""The scheduled graph, as a list and as a picture."""
