"""Reads any table as chunks of Arrow columns. Imported on first use, since it needs an extra."""

from jaxdl._util.extras import require

require("pyarrow", "tables")
