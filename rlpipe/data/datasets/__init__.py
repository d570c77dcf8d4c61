"""Reading recorded experience: Minari datasets, and files, tables or arrays with a row for each step."""
