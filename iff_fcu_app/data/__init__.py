"""From a site's files to cached arrays.

One of the `readers` lists the images with their labels. `assignment` gives each image a site and a split.
`preparation` then has `decoding` turn the files into pixels, and stores those in the `cache`.
"""
