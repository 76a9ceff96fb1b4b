"""The HTTP application and its web page. It needs no Ray."""
