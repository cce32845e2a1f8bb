"""Turns an image file into 8-bit RGB pixels."""
