"""What a run writes: its scratch, the OME-Zarr layers, the region table and run.json."""
