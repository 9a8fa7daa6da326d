"""Where a load's bytes come from: a checkpoint of ours, or another tool's files."""
