"""Rules about the time of a whole script, for `timeline`, `diagnose` and `tune`."""
