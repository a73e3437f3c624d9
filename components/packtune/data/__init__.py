"""Rows in, token samples out."""
