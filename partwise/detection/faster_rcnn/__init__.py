"""The Faster R-CNN baseline."""
