"""From rows and their outcomes to a batch's output."""
