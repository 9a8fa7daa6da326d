"""From a committed checkpoint to pieces, with every byte checked."""
