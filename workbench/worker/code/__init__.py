"""A Config as changes to the user's own source."""
