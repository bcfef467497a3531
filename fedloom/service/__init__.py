"""Code shared by the node and the aggregator: configuration, the program entry point and the per-job event loop."""
