"""The server state that passes from round to round, and the report on each round."""

from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import ConfigDict, Field, InstanceOf

from fedloom.aggregation import report_encoding
from fedloom.common.config import Settings
from fedloom.defences.interface import DefenceState
from fedloom.tensors.weights import Layout, Weights


class AggregationReport(Settings):
    """The outcome of each permitted update in a round, by client index. Organisations attest its digest."""

    model_config = ConfigDict(allow_inf_nan=True)

    format: Literal[1, 2] = 1
    """The encoding, which `RoundRules.report_format` sets."""
    round_number: int = Field(alias="round")
    accepted: tuple[int, ...] = ()
    rejected: dict[int, InstanceOf[str]] = Field(default_factory=dict)
    """Each value is a `Reason`, or the plain text of a user's defence or of a stored report in format 1."""
    flags: dict[int, tuple[int, ...]] = Field(default_factory=dict)
    """The indices, in `Layout.parameters`, of the parameters that the defence flagged."""
    similarity: dict[int, float] = Field(default_factory=dict)
    """The sum over parameters of ‖change‖² / ‖previous tensor‖²."""
    mean_sample_count: int | None = Field(default=None, alias="usual_samples")
    """The capped mean of the sample counts. With `DefenceSpec.equal_steps` it sets the next round's step count."""
    defence_state: dict[int, tuple[float, ...]] = Field(default_factory=dict, alias="memory")
    """What the defence keeps for later rounds."""

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Parse a stored report. Raise `ValueError` if it is malformed, or in format 2 and not canonical."""
        report = cls.model_validate(report_encoding.decode_fields(content))
        if report.format == 2 and report.to_bytes() != content:
            raise ValueError("it is not the canonical encoding of its report")
        return report

    def to_bytes(self) -> bytes:
        """Return the encoding that stores hold and whose digest organisations attest."""
        fields = {info.alias or name: getattr(self, name) for name, info in type(self).model_fields.items()}
        return report_encoding.encode_format_1(fields) if self.format == 1 else report_encoding.encode_format_2(fields)


@dataclass(frozen=True)
class ServerState:
    """Everything that a round needs from the rounds before it."""

    layout: Layout
    model: Weights
    rules_version: int
    """A key of `RULES`. The job's proposal names it, and it never changes."""
    round_number: int = 0
    """The number of the last completed round."""
    mean_sample_count: int | None = None
    defence_state: DefenceState = field(default_factory=dict)
    optimiser_state: Weights = field(default_factory=dict)
    """The server optimiser's tensors. FedAvg has none, so no rules version stores or restores them."""

    @classmethod
    def from_report(cls, layout: Layout, model: Weights, report: AggregationReport | None, rules_version: int) -> Self:
        """Rebuild the state from the `model` and `report` that a round produced. `report` is None before round 1."""
        if report is None:
            return cls(layout, model, rules_version)
        return cls(layout, model, rules_version, report.round_number, report.mean_sample_count, report.defence_state)

    def build_unchanged_report(self, rejected: dict[int, str]) -> AggregationReport:
        """Return the report of a next round that accepts no update and runs no defence."""
        return AggregationReport(
            round_number=self.round_number + 1,
            rejected=rejected,
            mean_sample_count=self.mean_sample_count,
            defence_state=dict(self.defence_state),
        )
