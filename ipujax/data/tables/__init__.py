"""Reading CSV, TSV, JSON Lines and Parquet as tables, and deciding what their cells and columns mean."""
