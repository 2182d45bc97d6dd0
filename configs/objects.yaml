# Merge a slide's regions into objects, and measure them:
#
#     python -m pipeline run configs/objects.yaml
#
# Another scale segments no pixel again:
#
#     python -m pipeline run configs/objects.yaml --set regions_from=out/objects --set objects.scale=64 --output out/fine
#     python -m pipeline export out/objects --layer objects --scale 64 --to fine.geojson
#
# docs/objects.md explains the scale and the table.

input:
  path: sample:slide

meanshift:             # the defaults; configs/slide.yaml explains them

objects:
  scale: 256           # contrast times thickness; about 50 keeps nuclei, and 256 tissue compartments

output:
  path: out/objects
