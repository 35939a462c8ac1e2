"""The pool of candidate parts, their responses and their selection."""
