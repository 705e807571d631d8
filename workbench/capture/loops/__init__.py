"""Take the step of a training loop that is written by hand, so that a worker can run it.

A loop is read and never tried, since a trial step would change the user's variables.

1. `running_loop` recognises the loop when the user's code begins to read a dataset, or else when
   it begins its first gradient.
2. `reach` follows the names in its body to their objects, which tells whether it trains.
3. `cores` finds the code that updates variables. Only a core can become a `tf.function`.
   Without a dataset, `selections` finds where they pick their batch from arrays, and `feeding`
   makes a generator of the code that gives the batches.
4. `statements` drops what a measurement must not run, such as saving a file.
5. `compiling` makes a function of what is left, and `extraction` puts it all in a `LoopStep`.
6. `step_model` wraps the step in a `StepModel`, which stands in for a Keras model.

`Workbench.from_step` is given the one core, and so begins at 6. `batches` wraps its data if that
is no `tf.data.Dataset`. `syntax` has the searches of syntax trees that all of them use.
"""
