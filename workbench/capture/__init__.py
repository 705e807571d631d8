"""Turn live objects, functions or a script into a `Workload`, and restore it in a worker."""
