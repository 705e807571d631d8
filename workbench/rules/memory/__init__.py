"""Rules about what real training allocates and keeps. They run in a worker."""
