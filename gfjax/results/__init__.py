"""The typed contents of results.json."""
