"""Rules about a training that runs, but learns the wrong thing. They run in a worker."""
