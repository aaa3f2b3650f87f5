"""A model's variables and their states: declared, found in data or binned, and tables over them."""
