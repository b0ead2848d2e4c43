"""Stored formats: their file names, typed records and version checks. Nothing here imports torch."""
