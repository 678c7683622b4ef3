"""Findings, their patterns, and known-findings files."""
