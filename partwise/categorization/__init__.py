"""Image categorization by shared parts (No Spare Parts)."""
