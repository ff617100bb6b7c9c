"""Running many candidate networks on one batch: fused, or in a plain loop."""
