"""Training an SVM, and the files that learning reads: annotations, models and the regions of an earlier run."""
