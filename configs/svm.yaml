# Learn classes from a few annotations, and give one to every region of a slide:
#
#     python -m pipeline run configs/svm.yaml
#
# After a change to the annotations, reuse the regions:
#
#     python -m pipeline run configs/svm.yaml --set regions_from=out/svm --output out/svm-2
#
# docs/learning.md explains every key.

input:
  path: sample:slide

meanshift:             # configs/slide.yaml explains its keys
  range_radius: auto   # lower for a smoother image

svm:
  over: regions        # or pixels, which needs no meanshift section
  annotations: slide.geojson   # QuPath's format, relative to this file; these are model-labelled, as an example
  kernel: rbf          # linear, poly, rbf or sigmoid
  features: auto       # or a list, such as [mode, std]
  C: auto              # a higher number follows the annotations more closely

output:
  path: out/svm
