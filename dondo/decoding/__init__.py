"""CTC decoding: greedy, beam search with n-gram shallow fusion and hotwords, and forced alignment."""
