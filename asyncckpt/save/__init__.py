"""From pieces to a committed checkpoint."""
