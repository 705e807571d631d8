"""Rules about settings of the model and the data that cost time. They run in a worker."""
