"""The w2v-BERT 2.0 encoder and its CTC head."""

SELF_CONDITIONED_TYPE = "dondo-self-conditioned"  # Here, so that a config can be read without Transformers.
