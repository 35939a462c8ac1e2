"""Predictors for image files, and the result objects that they return."""
