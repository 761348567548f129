"""Long recordings to timed text."""
