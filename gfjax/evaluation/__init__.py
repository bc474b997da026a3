"""Scores of a pretrained model under several policies."""
