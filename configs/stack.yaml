# Segment a stack in 3-D:
#
#     python -m pipeline run configs/stack.yaml

input:
  path: sample:stack   # built in: 60 bright balls under noise
  pixel_size: null     # micrometres along z, y and x, where the file does not say

features:
  range: auto          # or [low, high]: the intensities that become 0 and 100

meanshift:
  spatial_radius: 4    # pixels along x; the other axes follow the voxel size
  range_radius: 6.5    # on that scale of 0 to 100
  min_size: 50         # voxels
  per_plane: false     # true segments each plane alone

output:
  path: out/stack
