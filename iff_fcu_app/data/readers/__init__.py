"""One reader for each `data.format`. Each lists the images with their labels, and decodes none."""
