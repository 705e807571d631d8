"""The live panel: a view of a Session, with a control for each knob."""
