"""Implementations of the `partwise` subcommands."""
