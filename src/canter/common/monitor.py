"""The names of Stable-Baselines3's `common.monitor`."""

from canter.envs.monitor import Monitor, ResultsWriter
from canter.log.monitor_files import LoadMonitorResultsError, get_monitor_files, load_results

__all__ = ["LoadMonitorResultsError", "Monitor", "ResultsWriter", "get_monitor_files", "load_results"]
