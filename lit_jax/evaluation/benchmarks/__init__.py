"""Labelled test sets: where their images are, and which class names and templates go with them."""
