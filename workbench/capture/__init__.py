"""Turn live objects, functions or a script into a portable `Workload`, and restore it in a worker."""
