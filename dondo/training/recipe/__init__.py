"""Recipes: the schema, YAML files and overrides, and the built-in recipes."""
