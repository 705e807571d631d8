"""Changes to the work itself that claim to leave learning alone, and the proofs of that claim."""
