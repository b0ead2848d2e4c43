# The strictest Kalenjin policy of the Kenyan streaming study (Gatere, arXiv 2607.18912).
name: kenyan-strict
version: 3
extends: standard

languages:
  kln:
    exclude: {a long pause: "long[ _-]pause", a digit: '\d'}
    min_words: 3
