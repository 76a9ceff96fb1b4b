"""CUDA without a GPU: a stand-in for CuPy that runs the real kernels on an emulated chip."""
