"""Built-in synthetic datasets."""
