"""What there is to run on: corpora as tokens, and arrays and tables as examples."""
