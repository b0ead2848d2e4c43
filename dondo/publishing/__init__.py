"""The model card, and uploading to the Hub."""
