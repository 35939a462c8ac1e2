"""The network of the `detect` recipe: an object locator, then voting in a crop of each object."""
