"""Everything that involves Lightning."""
