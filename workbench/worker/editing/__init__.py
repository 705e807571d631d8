"""Edit the user's own source. Knobs and remedies write their code with this package.

- `program.Program` is the way in. It holds all the user's files or cells, knows the call of `fit`,
  collects edits, and at the end gives them as a `Patch`. `loop_edits.LoopProgram` does the same
  around a training loop that is written by hand.
- `model`, `optimizers`, `pipeline` and `fit_call` make the edits that several knobs need.
- `settings` decides where a new value goes: into the call, or into a definition such as
  `BATCH = 32`, which `definitions` finds. `imports` and `startup` find places for new lines.
- `source.Source` is one file or cell. It records edits as `changes` to the nodes of Python's own
  syntax tree. `concrete/` carries them out with LibCST, which keeps comments and layout.
- `protocol/patching.py` presents the result: as a diff for a script, and else as lines to paste.
"""
