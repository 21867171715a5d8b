"""What `python -m torchlass` prints."""
