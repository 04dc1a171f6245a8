"""The totals of a job, and whether it counts as failed."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

from jaxgen.jobs.output.records import RowResult

_MAX_ERROR_COUNT = 5


@dataclass
class Summary:
    output: str
    rows: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    repeats: int = 0
    finish_reasons: Counter[str] = field(default_factory=Counter)  # Counts samples.
    first_errors: list[str] = field(default_factory=list)
    records: int = 0
    error_rows: int = 0
    incomplete_rows: int = 0  # Rows in which the token limit cut a structured output.
    first_incomplete: str | None = None

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        reasons = Counter(values["finish_reasons"])
        # In an older summary, each failed row counts as one sample.
        values = {"error_rows": reasons["error"]} | values | {"finish_reasons": reasons}
        return cls(**values)

    @property
    def errors(self) -> int:
        return self.finish_reasons["error"]

    @property
    def has_only_errors(self) -> bool:
        return 0 < self.errors == self.finish_reasons.total()

    def get_share(self, finish_reason: str) -> float:
        return self.finish_reasons[finish_reason] / max(self.finish_reasons.total(), 1)

    def add(self, result: RowResult) -> None:
        row = result.counters
        self.rows += 1
        self.records += len(result.records)
        self.prompt_tokens += row.prompt_tokens
        self.completion_tokens += row.completion_tokens
        self.repeats += row.repeats
        for reason in row.finish_reasons:
            self.finish_reasons[reason] += 1
        if row.error:
            self.error_rows += 1
            if len(self.first_errors) < _MAX_ERROR_COUNT:
                self.first_errors.append(row.error)
        if row.incomplete:
            self.incomplete_rows += 1
            self.first_incomplete = self.first_incomplete or row.incomplete

    def extend(self, later: Self) -> None:
        """Adds the totals of the rows that follow."""
        for name in (
            "rows",
            "records",
            "prompt_tokens",
            "completion_tokens",
            "repeats",
            "error_rows",
            "incomplete_rows",
        ):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.finish_reasons += later.finish_reasons
        self.first_errors = (self.first_errors + later.first_errors)[:_MAX_ERROR_COUNT]
        self.first_incomplete = self.first_incomplete or later.first_incomplete

    def describe_failure(self, *, strict: bool) -> str | None:
        """Returns the reason that the job failed, or None if it succeeded."""
        if self.has_only_errors:
            return f"No row succeeded. {self.first_errors[0]}"
        if strict and self.errors:
            return (
                f"{self.error_rows:,} of {self.rows:,} rows failed with `strict=true`. {self.first_errors[0]}"
            )
        if strict and self.incomplete_rows:
            return (
                f"The token limit cut the structured output of {self.incomplete_rows:,} of {self.rows:,} "
                f"rows with `strict=true` (first: {self.first_incomplete}). Raise `max_new_tokens`."
            )
        return None

    def __str__(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.finish_reasons.most_common())
        rows = f"{self.rows:,} row{'s' * (self.rows != 1)}"
        lines = [f"{rows}, {self.prompt_tokens:,} tokens in, {self.completion_tokens:,} out."]
        lines[0] += f" Ended as: {reasons}." if reasons else ""
        if self.incomplete_rows:
            lines.append(
                f"Rows whose structured output was cut by the token limit: {self.incomplete_rows:,} "
                f"(first: {self.first_incomplete})."
            )
        if self.errors:
            lines += [f"Errors: {self.errors:,}.", *(f"  {error}" for error in self.first_errors)]
        return "\n".join(lines)
