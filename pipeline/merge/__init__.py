"""The reduction: from the fragments in each chunk to regions, their numbers and their sums.

A fragment is named by the raster index of its first pixel in the whole image. In the terms of union-find, a region's
first fragment is its *root*, and the others are its *members*. Regions are numbered by *slabs*: runs of raster indices
that do not depend on the chunk grid. No step holds more than a bounded share of the image.

1. `faces`      for each chunk, the pairs of fragments that are linked across its faces
2. `tree`       the chunk grid, halved until each leaf has few enough pairs
3. `join`       for each node of that tree, from the leaves up, union-find over its pairs
4. `slabs`      from the count of roots along the raster, the slabs
5. `numbering`  for each slab, its regions in order with their sums
"""
