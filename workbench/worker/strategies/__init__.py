"""A class for each value of the `strategy` knob, and what those that run in several processes share."""
