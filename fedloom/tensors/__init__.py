"""Model weights, quantised updates, and arithmetic on them that gives the same bits on every machine."""
