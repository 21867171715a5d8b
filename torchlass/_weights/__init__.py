"""One class for each format of weight, behind the protocol of `format.py`."""
