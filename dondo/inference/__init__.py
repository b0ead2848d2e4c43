"""Offline and streaming inference with a trained model."""
