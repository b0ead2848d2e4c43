# For text typed without the special letters: converts 3 to ɛ and ) to ɔ, where the language has them.
name: informal
version: 3
extends: standard

shared:
  fold_typed: true
