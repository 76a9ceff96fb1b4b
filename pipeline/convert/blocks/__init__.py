"""Parts of a graph that several families write."""
