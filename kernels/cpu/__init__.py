"""The CPU target: threaded SIMD kernels in C, called through ctypes."""
