"""Results as figures, sentences, tables and a page."""
