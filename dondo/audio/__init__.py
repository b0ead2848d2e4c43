"""Audio decoding, filterbank features and online CMVN, in NumPy."""
