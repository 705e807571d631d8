"""One module for each knob."""
