"""Jobs, their store, the process pool and Dask."""
