"""What a batch keeps on disk, so that it can go on after a kill."""
