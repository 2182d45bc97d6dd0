"""The reduction: from the parts in each chunk to regions, their numbers and their sums.

A part is named by its first pixel's raster index in the whole image, and a region by its first part. The other parts
of a region are its *guests*. Regions are numbered by *bands*: runs of raster indices that the chunk grid has no say in.

1. `seams`      for each chunk, the pairs of parts that its faces link
2. `join`       one task: the region of each guest, and so the number of regions before each band
3. `numbering`  for each band, its regions in order with their sums; for each chunk, the labels of its parts
"""
