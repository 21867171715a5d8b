"""PEFT: its wrappers around layers, and what it trains."""
