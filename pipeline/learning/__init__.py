"""What k-means and the SVM take from files: annotations, models and earlier regions; and training."""
