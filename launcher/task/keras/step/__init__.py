"""One step of Keras, run by each worker on its own rows so that all end as one process would.

The rule throughout: a worker's loss is such that the workers' losses, weighted by their shares of the rows,
add up to the loss of the whole batch. A mean over rows obeys it by itself, and so does a regulariser.

The hooks here stand only while a step is traced, or while it runs if Keras runs it eagerly.
"""
