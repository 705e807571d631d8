"""Which setting is fastest?

`tune` is a greedy search within a time budget. It keeps a best setting, at first the code as
written, and lets a few other settings at a time race against it in short turns. `tuner.py` runs
the first five steps, and `run.py` the last:

1. Try the knobs that remove needless work, and the fixes of an earlier `diagnose`.
2. Split the best setting's step into input and compute. Race the knobs that could save the most,
   first several at once, and then one change at a time.
3. If the user allows knobs that change learning, take the fastest that passes `check`.
4. Try the winner without each of its knobs, and keep those whose own gain is shown (an ablation).
5. Write the winner's patch and run it: the last check. Drop the knobs that make it fail.
6. Measure the winner again in fresh workers, since the best of many noisy results overstates its
   gain.

For a script, `script.py` goes before and after these. It times the whole script, turns to its
largest training, rewrites calls of Keras, and at the end times the patched script.

Each step ends early enough to leave time for the later ones. The other modules each answer one
question:

    space.py        Which values may each knob take?
    proposals.py    Which settings should be tried next?
    search.py       What has been measured, and which setting is the best so far?
    racing.py       Does one of these settings beat the best?
    learning.py     Does a faster setting still learn?
    ablation.py     What is each of the winner's knobs worth?
    patches.py      Which part of the winner passes the last check?
    final_time.py   How much time do steps 5 and 6 need?
    result.py       What does the user get?

No knob is listed here. Each declares its traits and its values in `config/knobs.py`.
"""

from workbench.questions.tune.record import Tuning
from workbench.results.registry import register

register("tuning", Tuning, f"{__name__}.view:VIEW")
