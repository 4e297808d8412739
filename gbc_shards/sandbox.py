"""DuckDB for SQL that users write: it sees the tables handed to it, and no file, host or variable."""

import duckdb


def sandboxed_duckdb() -> duckdb.DuckDBPyConnection:
    db = duckdb.connect(
        config={
            "threads": 1,
            "temp_directory": "",
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
    )
    db.execute(
        "SET python_enable_replacements = false; SET enable_progress_bar = false;"
        "SET enable_external_access = false; SET lock_configuration = true"
    )
    return db
