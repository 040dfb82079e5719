"""Label files as annotation tools export them.

Each format has a module that turns a file into the images and shapes of `label_file` and `shapes`. `reading` picks
the format and draws a photo's mask, and `names` matches the names in a label file with the files on the disk.
"""
