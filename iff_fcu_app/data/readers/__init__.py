"""One reader for each `data.format`. Each lists the images with their labels, and decodes none.

A reader is a module that is named after its format, and has a function `read(settings, with_sites,
progress)`.
"""
