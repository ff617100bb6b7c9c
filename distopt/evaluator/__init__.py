"""Running many candidate networks on one batch.

A candidate is the base network plus one row of numbers, which a `Block` (blocks.py) turns into
changes of weights. `LoopEvaluator` (loop.py) runs candidates one by one. `FusedEvaluator`
(fused.py) gives the same outputs faster: it records the forward pass (trace.py), computes once
what no candidate changes (cache.py), and runs the rest for many at a time (batched.py).
check.py compares the two. In shapes, `n` counts candidates and `B` examples.
"""
