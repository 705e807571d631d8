"""The loop in which `scale` runs every scheme."""
