"""Live objects to pieces and back. The only place that knows the frameworks."""
