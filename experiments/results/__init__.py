"""Finished runs as data: their factors, means, differences and tables. Nothing here imports torch."""
