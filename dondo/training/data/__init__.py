"""Training data: the corpus, the sampler, microbatches, augmentation and the activation cache."""
