"""Reading, checking and preparing corpora."""
