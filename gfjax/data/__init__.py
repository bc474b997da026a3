"""Corpora and texts, as tokens."""
