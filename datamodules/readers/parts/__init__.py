"""The readers of part annotations, and the steps that they share."""
