"""A plan: everything needed to run one pipeline on inputs of one shape, or of one outline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from clflow.planner import explain
from clflow.planner.parts import Parts


@dataclass(eq=False)
class Plan(Parts):
    """What `Engine.prepare` returns. Only `explain` is public."""

    def explain(self, format: Literal["text", "mermaid"] = "text") -> str:
        """The kernels and the stages fused into each, their queues and waits, and the memory they use."""
        return explain.mermaid(self) if format == "mermaid" else explain.text(self)
