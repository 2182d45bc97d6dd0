"""The reduction: from the fragments in each chunk to regions, their numbers and their sums.

A fragment is named by the raster index of its first pixel in the whole image. In the terms of union-find, a region's
first fragment is its *root*, and the others are its *members*. Regions are numbered by *slabs*: runs of raster indices
that do not depend on the chunk grid.

1. `faces`      for each chunk, the pairs of fragments that are linked across its faces
2. `join`       one task: the root of each member, and so the number of regions before each slab
3. `numbering`  for each slab, its regions in order with their sums; for each chunk, the labels of its fragments
"""
