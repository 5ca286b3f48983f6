"""Measure an agent on cases of your own, and tell a real change from noise.

report = evaluate(agent, [Case("2 + 2?", expected="4")], {"exact": lambda case, result: result.content == "4"})
assert report.means["exact"] >= 0.9
"""

from agent_sync.evals.comparing import Comparison, Difference, compare
from agent_sync.evals.report import Case, Report, Trial
from agent_sync.evals.scoring import Judge, Scorer, evaluate

__all__ = ["Case", "Comparison", "Difference", "Judge", "Report", "Scorer", "Trial", "compare", "evaluate"]
