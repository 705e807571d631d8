"""Run the user's text to its end, harmlessly and with short trainings, and record its calls."""
