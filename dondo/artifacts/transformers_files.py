"""The names of the JSON files that Transformers saves beside a checkpoint's weights."""

CONFIG_FILES = ("config.json", "processor_config.json", "preprocessor_config.json", "special_tokens_map.json")
TOKENIZER_FILES = ("vocab.json", "tokenizer_config.json", "added_tokens.json")
