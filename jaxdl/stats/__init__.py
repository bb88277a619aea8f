"""What goes on inside a model as it trains: summaries, their storage, and a diagnosis."""

from jaxdl.stats.config import Measures, StatsConfig
from jaxdl.stats.diagnosis import Finding, diagnose
from jaxdl.stats.export import TensorBoard, to_dataframe
from jaxdl.stats.listener import StatsListener
from jaxdl.stats.recorder import Recorder
from jaxdl.stats.records import Report, RunInfo, StoredRun, Summary
from jaxdl.stats.storage import MemoryStorage, read, read_run
from jaxdl.stats.summaries import summarize

__all__ = [
    "Finding",
    "Measures",
    "MemoryStorage",
    "Recorder",
    "Report",
    "RunInfo",
    "StatsConfig",
    "StatsListener",
    "StoredRun",
    "Summary",
    "TensorBoard",
    "diagnose",
    "read",
    "read_run",
    "summarize",
    "to_dataframe",
]
