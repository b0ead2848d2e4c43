"""Workflows that apply a model to a corpus."""
