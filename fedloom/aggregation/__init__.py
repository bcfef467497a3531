"""The server's side of a round. Simulation, aggregators and the audit all call `compute_round`, and get the same bits.

| module | its job |
|---|---|
| `round_function` | `compute_round`: the only place where a round's steps are sequenced |
| `state` | `ServerState`, its input and output, and the `AggregationReport` that organisations sign |
| `interface` | `RoundUpdates`: Gram matrices and weighted sums, however the updates are held |
| `plaintext`, `streaming`, `secure` | Its implementations |
| `participation` | Who took part in a round, and when the permitted updates are too one-sided to move the model |
| `report_encoding` | The report's signed bytes |
| `rules` | The registry of rules versions, whose parts are `rules_v1`, `rules_v2` and the server optimiser `fedavg` |
"""

from fedloom.aggregation.interface import AggregationPlan, RoundUpdates
from fedloom.aggregation.participation import Participation
from fedloom.aggregation.plaintext import PlaintextUpdates
from fedloom.aggregation.round_function import compute_round
from fedloom.aggregation.rules import LATEST_RULES_VERSION, RULES, RoundRules
from fedloom.aggregation.state import AggregationReport, ServerState

__all__ = [
    "LATEST_RULES_VERSION",
    "RULES",
    "AggregationPlan",
    "AggregationReport",
    "Participation",
    "PlaintextUpdates",
    "RoundRules",
    "RoundUpdates",
    "ServerState",
    "compute_round",
]
