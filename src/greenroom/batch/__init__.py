"""Batches on Ray Data: the `process` stage, and the files of `greenroom batch`."""
