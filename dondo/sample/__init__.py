"""The synthetic sample corpus that `dondo demo` trains on."""
