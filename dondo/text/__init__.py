"""Text normalization, the character vocabulary and n-gram estimation."""
