"""Accounting for the files that a reader has not used."""
