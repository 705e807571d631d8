"""The plans of the rewrites, and the proofs that they leave learning alone.

A rewrite is a knob that changes the work itself. Its handler is in `worker/knobs/`.

| module | rewrite | job |
|---|---|---|
| `proof` | all | Compare the loss and the gradients on a copy of the model. |
| `graph_proof` | `eager` | Show that a step does as a graph what it did op by op. |
| `batch_metrics` | `validation_batch_size` | Show that no metric depends on the batch. |
| `frozen` | `precompute` | Cut the model where its frozen layers end. |
| `features` | `precompute` | Compute those layers' outputs for all the data. |
| `padding` | `trim_padding` | Find the padding. |
| `trimming` | `trim_padding` | Write the function that cuts it off. |
| `batching` | `vectorize` | Compare a map on batches with the same map on examples. |
| `pooling` | `processes` | Find a map's Python function, and check that it can be sent. |
| `pooled_map` | `processes` | Write the code that calls it in a pool. |
| `forking` | `processes` | Check that a PyDataset can be forked, and seed its batches. |
| `flow_cache` | `cache` | Keep the decoded images of a flow of `ImageDataGenerator`. |
"""
