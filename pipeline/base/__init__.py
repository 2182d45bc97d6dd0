"""What every other folder may use: errors, limits, geometry, files, progress, compilation and the machine."""
