"""Functions that draw figures from arrays and images."""
