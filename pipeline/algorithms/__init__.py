"""The algorithms, as plain data and as steps that a back end runs. They use neither Dask nor files."""
