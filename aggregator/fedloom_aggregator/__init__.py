"""The aggregator: one for each organisation. It stores updates, validates them, and recomputes and attests each round.

A node (`fedloom_node`) uploads its update to its own organisation's store, which this service runs, and commits the
update's digest to the ledger. `job_handler.AggregatorJobHandler` then follows the round through its phases:

1. `submit` ends when every awaited node has submitted, or when a quorum of organisations votes `Close` on a timeout.
2. In `permit`, `RoundProcessor.validate_updates` downloads every update from the store that has it, validates it, and
   casts one `Permit` ballot that lists the refused ones. An update that a quorum accepts is *permitted*.
3. In `attest`, `RoundProcessor.attest_round` passes the permitted updates to `fedloom.aggregation.compute_round`,
   which applies the defence and averages. It stores the new model and the aggregation report, and commits their
   digests in an `Attest` transaction. The computation is deterministic, so honest organisations attest equal digests.
4. A quorum of equal attestations makes the round `final`, and opens the next round on the attested model.
   `RoundProcessor.adopt_result` makes sure that the local store has that model, and posts its metrics.

A quorum is a majority of the job's organisations. `service.run_service` is the entry point.
"""
