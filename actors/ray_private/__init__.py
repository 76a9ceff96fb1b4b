"""What greenroom needs of Ray and can reach only by private names. So Ray's version is pinned.

The only other such names are in cluster/guard.py. tests/cluster/test_private_names.py lists all.
"""
