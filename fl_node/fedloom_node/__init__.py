"""The node: a federated-learning client that trains on one member's data and submits its updates.

In each round for which the node is selected, `job_handler.NodeJobHandler`:

1. fetches the round's starting model from the organisation's own store;
2. trains it on the local samples (`fedloom.training.client.TrainingClient`), which gives an update;
3. serialises the update (`update_encoder`) and uploads the file to that store;
4. commits the file's SHA-256 digest and the sample count to the ledger, in a `Submit` transaction.

The aggregators take it from there: see `fedloom_aggregator`. `service.run_service` is the entry point.
"""
