"""`skip_padding`: a stack of blocks runs on the real tokens alone, packed into one row."""
