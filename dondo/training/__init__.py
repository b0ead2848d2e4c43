"""Training: recipes, stages, batching and the run directory."""
