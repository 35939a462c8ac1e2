"""The readers of image-level labels: class directories, tables and lists."""
