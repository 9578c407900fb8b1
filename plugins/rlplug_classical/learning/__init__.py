"""Methods that learn from experience."""
