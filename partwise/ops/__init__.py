"""Operators on boxes, feature maps and images."""
