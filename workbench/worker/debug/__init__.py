"""Finding the first cause of a NaN, an error or a leak."""
