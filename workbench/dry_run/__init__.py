"""Run the user's own text to its end, harmlessly and with its trainings cut short, and keep a record of its calls."""
