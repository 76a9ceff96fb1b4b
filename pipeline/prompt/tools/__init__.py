"""Tool calls: offering them, constraining them and reading them back."""
