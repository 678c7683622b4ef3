"""Faults to plant, and the means to plant and hunt them."""
