"""Ablation studies: variants (arms) of one recipe, trained with several seeds and compared on the dev set."""
