"""Examine a training that runs, but may learn the wrong thing.

Start at `examination.py`. It reads a sample of the data (`data.py`), traces one step (`trace.py`),
and shows both (`evidence.py`) to the rules in `workbench/rules/learning/`. It then tests each
hypothesis by training a copy of the model with its remedy, and one without (`training.py`).
"""
