"""Samples in, packs out."""
