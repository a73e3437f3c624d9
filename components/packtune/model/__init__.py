"""A pack in, a summed loss out."""
