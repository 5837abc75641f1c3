"""Check a policy before it ships: on recorded runs, and on runs made up to break it."""

from checkrail.analysis.backtesting import Backtest, backtest
from checkrail.analysis.diagram import graph
from checkrail.analysis.report import Verification
from checkrail.analysis.verification import verify

__all__ = ["Backtest", "Verification", "backtest", "graph", "verify"]
