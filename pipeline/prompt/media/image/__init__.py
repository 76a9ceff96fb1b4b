"""Pictures, and the pages of documents, as a viewer shows them."""
