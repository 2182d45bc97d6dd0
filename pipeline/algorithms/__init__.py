"""What is computed, as plain data and steps over a back end. Nothing here knows of Dask or files."""
