"""From a batch's input to its rows."""
