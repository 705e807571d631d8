"""A class for each value of the `strategy` knob, and the parts of those that use a cluster."""
