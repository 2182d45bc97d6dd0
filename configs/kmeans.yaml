# Sort a slide's pixels into clusters of colour, with no training:
#
#     python -m pipeline run configs/kmeans.yaml
#
# docs/learning.md explains every key.

input:
  path: sample:slide

kmeans:
  over: pixels         # or regions, after a meanshift section or with regions_from
  clusters: 4          # numbered from dark to light
  seed: 0

output:
  path: out/kmeans
