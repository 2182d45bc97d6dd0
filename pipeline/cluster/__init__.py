"""Where tasks run. Only this package knows of Dask."""
