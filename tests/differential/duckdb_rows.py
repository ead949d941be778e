"""Runs each line of standard input in DuckDB, and prints its rows as a line of JSON, or null if it fails."""

import decimal
import json
import sys

import duckdb


def tagged(value: object) -> object:
    """An integer becomes {"#": digits}, since JSON's numbers do not hold every one exactly."""
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return {"#": str(value)}
    if isinstance(value, (float, decimal.Decimal)):
        return {".": str(value)}
    if isinstance(value, (list, tuple)):
        return [tagged(item) for item in value]
    if isinstance(value, dict):
        return {key: tagged(item) for key, item in value.items()}
    return value


def main() -> None:
    database = duckdb.connect(config={"threads": 1})
    for statement in sys.stdin:
        try:
            rows = tagged(database.execute(statement).fetchall())
        except duckdb.Error:
            rows = None
        print(json.dumps(rows))


if __name__ == "__main__":
    main()
