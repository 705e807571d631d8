"""Rules about exceptions and retracing. Any worker runs them, so they import little."""
