"""Live objects, functions or a script, to a portable `Workload` and back."""
