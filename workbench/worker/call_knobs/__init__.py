"""The knobs that edit a script's calls of Keras. They are planned from a dry run's record."""
