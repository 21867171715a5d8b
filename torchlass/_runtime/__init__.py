"""The compiled libraries, and the state that every call consults."""
