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

meanshift:             # the defaults; configs/slide.yaml explains them

svm:
  over: regions        # or pixels, which needs no meanshift section
  annotations: slide.geojson   # QuPath's format, relative to this file; these are model-labelled, as an example
  kernel: rbf          # linear, poly, rbf or sigmoid
  C: 1.0               # a higher value follows the annotations more closely

output:
  path: out/svm
