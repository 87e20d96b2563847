"""Reading any of the log formats back into arrays."""

from canter.log.reading.arrays import Series, restore_logged_data, restore_series, series_in
from canter.log.reading.finding import has_logs, read_rows
from canter.log.reading.rows import LogError

__all__ = ["LogError", "Series", "has_logs", "read_rows", "restore_logged_data", "restore_series", "series_in"]
