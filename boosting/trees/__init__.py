"""Tree and forest representations."""
