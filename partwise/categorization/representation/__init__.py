"""Image regions and their features."""
