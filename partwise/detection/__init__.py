"""Part detectors, and the layers and losses that they share."""
