"""The CUDA target. Importing this package, or `probe`, needs no CuPy."""
