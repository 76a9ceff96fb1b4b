"""The decode loop: scheduling, pages and sampling."""
