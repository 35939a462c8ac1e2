"""Reading and writing of images, annotation files and output files."""
