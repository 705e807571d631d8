"""Making, judging and timing the variants of a trained model."""
