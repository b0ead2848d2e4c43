# The standard rules, with capitals and punctuation kept, as in the WAXAL challenge's references.
name: cased
version: 2
extends: standard

keep_case: true
punctuation: '.,?!;:"።፣፤፧،؛؟'  # Latin, Ethiopic and Arabic.
