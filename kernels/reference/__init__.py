"""The NumPy target: each operation at its plainest. The other targets are judged against it."""
