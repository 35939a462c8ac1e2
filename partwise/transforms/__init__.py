"""Crops, flips, color jitter, synthetic occlusion and mosaics of training images."""
